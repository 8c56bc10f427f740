// Python stacks, with the user's own innermost line first and the libraries' frames folded.

import { html } from "../vendor/htm-preact.js";
import { count, nameRanks } from "../words.js";
import { Block } from "./basics.js";

/**
 * Each of the `groups` holds ranks whose stacks are alike. Records of earlier releases have only the `text`.
 * With `isBrief`, all but the user's line is folded.
 */
export function Stacks({ groups, text, isBrief }) {
  if (!groups.length) return text ? html`<${Folded} isFolded=${isBrief}><${Block}>${text}<//><//>` : null;
  return groups.map((group) => html`<${Group} ...${group} isBrief=${isBrief} />`);
}

const Folded = ({ isFolded, children }) => (isFolded ? html`<details><summary>The whole stack</summary>${children}</details>` : children);

function Group({ ranks, started_by, threads, note, isBrief }) {
  const origin = started_by === null ? "" : ` of those that rank ${started_by} has started`;
  const own = threads.find((thread) => thread.is_stalled)?.frames.findLast((frame) => frame.is_users);
  return html`
    <div class="stack">
      ${ranks.length > 0 && html`<p class="ranks">${nameRanks(ranks)}${origin}</p>`}
      ${own && html`<${OwnLine} ...${own} />`}
      <${Folded} isFolded=${isBrief && threads.length > 0}>
        ${threads.map((thread) => html`<${Thread} ...${thread} />`)}
        ${note && html`<${Block}>${note}<//>`}
      <//>
    </div>
  `;
}

const OwnLine = ({ file, line, function: name, source }) => html`
  <div class="own-line">
    <p><strong>${`${file.split("/").at(-1)}:${line}`}</strong> in ${name} <span class="muted">${file}</span></p>
    ${source && html`<code>${source}</code>`}
  </div>
`;

const Thread = ({ name, frames }) => html`
  <p class="muted">${name} (most recent call last)</p>
  ${runsOf(frames).map((run) => html`<${Frames} frames=${run} />`)}
`;

/** Cuts frames into runs that are all the user's own, or all of libraries. */
function runsOf(frames) {
  const runs = [];
  for (const frame of frames) {
    if (runs.at(-1)?.[0].is_users === frame.is_users) runs.at(-1).push(frame);
    else runs.push([frame]);
  }
  return runs;
}

function Frames({ frames }) {
  const block = html`<${Block}>${frames.map(written).join("\n")}<//>`;
  if (frames[0].is_users) return block;
  return html`<details><summary>${count(frames.length, "frame")} of libraries, ending in ${frames.at(-1).function}</summary>${block}</details>`;
}

function written({ file, line, function: name, source }) {
  const place = `  File "${file}", line ${line}, in ${name}`;
  return source ? `${place}\n    ${source}` : place;
}
