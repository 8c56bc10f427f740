// A Python stack, with the user's own innermost line first and the libraries' frames folded.

import { html } from "../vendor/htm-preact.js";
import { count } from "../words.js";
import { Block } from "./basics.js";

const FRAME = /^\s+File "(?<file>.*)", line (?<line>\d+), in (?<name>.*)/;
const OF_A_LIBRARY = /^<|\/(site|dist)-packages\/|\/lib\/python3[.\d]*\/|\/stageward(_worker|_proto)\/|\/core\/stageward\//;
const RANKS = /^(Ranks? [^:]*):$/;

/** Returns the words with which a job's reason begins, and the stack that may follow them. */
export function splitOffStack(text) {
  const start = text.search(/^(Ranks? [^:\n]*:|.*\(most recent call last\):)$/m);
  return start < 0 ? [text, ""] : [text.slice(0, start).trimEnd(), text.slice(start)];
}

/** Cuts a stack into frames, each with the lines under it, and the other lines, such as headings and the error. */
function partsOf(text) {
  const parts = [];
  for (const row of text.split("\n")) {
    const frame = FRAME.exec(row)?.groups;
    if (frame) parts.push({ ...frame, isOwn: !OF_A_LIBRARY.test(frame.file), rows: [row] });
    else if (parts.at(-1)?.file && row.startsWith("    ")) parts.at(-1).rows.push(row);
    else parts.push({ rows: [row] });
  }
  return parts;
}

/** Cuts a list into runs. `starts` says of an item and the one before it whether a new run begins. */
function runsOf(items, starts) {
  const runs = [];
  items.forEach((item, at) => (!at || starts(item, items[at - 1]) ? runs.push([item]) : runs.at(-1).push(item)));
  return runs;
}

/** Ranks whose stacks are alike come under one heading. With `isBrief`, all but the user's line is folded. */
export const Stack = ({ text, isBrief }) =>
  runsOf(partsOf(text), ({ rows }) => RANKS.test(rows[0])).map((parts) => {
    const ranks = RANKS.exec(parts[0].rows[0])?.[1];
    const own = parts.findLast((part) => part.isOwn);
    const frames = html`<${Frames} parts=${ranks ? parts.slice(1) : parts} isWhole=${isBrief && !own} />`;
    return html`
      <div class="stack">
        ${ranks && html`<h3>${ranks}</h3>`}
        ${own && html`<${OwnLine} ...${own} />`}
        ${isBrief ? html`<details><summary>The whole stack</summary>${frames}</details>` : frames}
      </div>
    `;
  });

const OwnLine = ({ file, line, name, rows }) => html`
  <div class="own-line">
    <p><strong>${`${file.split("/").at(-1)}:${line}`}</strong> in ${name} <span class="muted">${file}</span></p>
    ${rows[1] && html`<code>${rows[1].trim()}</code>`}
  </div>
`;

function Frames({ parts, isWhole }) {
  const isFolded = (part) => Boolean(part.file) && !part.isOwn;
  const runs = runsOf(parts, (part, before) => isFolded(part) !== isFolded(before));
  return runs.map((run) => {
    const text = run.flatMap((part) => part.rows).join("\n");
    if (!isFolded(run[0]) || isWhole) return text.trim() && html`<${Block}>${text}<//>`;
    return html`<details><summary>${count(run.length, "frame")} of libraries, ending in ${run.at(-1).name}</summary><${Block}>${text}<//></details>`;
  });
}
