// An incident as a picture: a box for each rank with its streams, and an arrow for each wait.

import { html } from "../vendor/htm-preact.js";
import { HANGS } from "../verdicts.js";
import { clip, count, nameRanks } from "../words.js";
import { AtWidth } from "./width.js";

const MOST_BOXES = 16;
const MOST_LISTED = 64;
const WIDEST = 480;
const LINE = 20;
const GAP = 12;
const MARGIN = 36;
const PADDING = 10;
const LETTER = 7.3;

export function Waits({ incident }) {
  const { waits } = incident;
  return html`
    <${AtWidth} draw=${(width) => html`<${Picture} incident=${incident} width=${Math.min(width, WIDEST)} />`} />
    ${waits.length > 0 && html`
      <p class="muted legend">Each arrow goes from the dot of an op that waits to the rank that it waits for.</p>
      <details>
        <summary>${count(waits.length, "wait")} in words</summary>
        ${waits.slice(0, MOST_LISTED).map((wait) => html`<p>${inWords(wait)}</p>`)}
        ${waits.length > MOST_LISTED && html`<p class="muted">The report has the others.</p>`}
      </details>
    `}
  `;
}

const inWords = (wait) => `Rank ${wait.rank} (${wait.op}) waits for rank ${wait.on_rank} (${wait.on_op}).`;

function Picture({ incident, width }) {
  const boxes = boxesOf(incident);
  let height = 2;
  for (const box of boxes) {
    box.top = height;
    box.height = LINE * (box.rows.length + 1) + PADDING;
    height += box.height + GAP;
  }
  const boxWidth = width - 2 * MARGIN;
  const paths = new Set(incident.waits.map((wait) => pathOf(wait, boxes, boxWidth)).filter(Boolean));
  return html`
    <svg class="waits" width=${width} height=${height} role="img" aria-label="The ranks, their streams, and who waits for whom">
      <marker id="tail" viewBox="0 0 4 4" refX="2" refY="2" markerWidth="4" markerHeight="4"><circle cx="2" cy="2" r="2" /></marker>
      <marker id="head" viewBox="0 0 8 8" refX="6" refY="4" markerWidth="6" markerHeight="6" orient="auto"><path d="M0,0 L8,4 L0,8 z" /></marker>
      ${boxes.map((box) => html`<${Box} ...${box} width=${boxWidth} />`)}
      ${[...paths].map((path) => html`<path class="arrow" d=${path} marker-start="url(#tail)" marker-end="url(#head)" />`)}
    </svg>
  `;
}

/** The culprit comes first. Ranks that there is no room for share the last box, so that a long cycle still closes. */
function boxesOf(incident) {
  const involved = new Set([incident.rank, ...incident.waits.flatMap((wait) => [wait.rank, wait.on_rank])]);
  involved.delete(null);
  const ranks = [...involved];
  const waitsOfRank = Map.groupBy(incident.waits, (wait) => wait.rank);
  const alone = ranks.length > MOST_BOXES ? ranks.slice(0, MOST_BOXES - 1) : ranks;
  const boxes = alone.map((rank) => boxOf(rank, incident, waitsOfRank));
  const others = ranks.slice(alone.length);
  if (!others.length) return boxes;
  return [...boxes, { ranks: others, title: count(others.length, "more rank"), rows: [{ text: nameRanks(others) }] }];
}

function boxOf(rank, incident, waitsOfRank) {
  const node = incident.node_of_rank[rank];
  const rows = rowsOf(rank, incident, waitsOfRank.get(rank) ?? []);
  let mark = null;
  if (incident.kind === "deadlock" && isInCycle(rank, waitsOfRank)) mark = "↻ in the cycle";
  else if (rank === incident.rank || incident.ranks.includes(rank)) mark = "✕ culprit";
  if (mark) rows.unshift({ text: mark, style: "mark" });
  return { ranks: [rank], title: `Rank ${rank}${node ? ` on ${node}` : ""}`, isCulprit: Boolean(mark), rows };
}

function isInCycle(rank, waitsOfRank) {
  const awaitedBy = (waiter) => waitsOfRank.get(waiter)?.map((wait) => wait.on_rank) ?? [];
  const reached = new Set(awaitedBy(rank));
  for (const other of reached) awaitedBy(other).forEach((next) => reached.add(next));
  return reached.has(rank);
}

function rowsOf(rank, incident, ownWaits) {
  function stateOf({ op, running }) {
    if (!op) return "not begun";
    if (!running) return `${op} done`;
    if (ownWaits.some((wait) => wait.op === op)) return `${op} waits`;
    if (!incident.ops.includes(op)) return `${op} started`;
    return `${op} ${HANGS.includes(incident.kind) ? "stalled" : "stopped"}`;
  }
  const streams = incident.streams.filter((state) => state.rank === rank).sort((a, b) => a.stream.localeCompare(b.stream));
  const rows = streams.map((state) => ({ stream: state.stream, op: state.op, text: stateOf(state), style: state.running ? "" : "label" }));
  const hostWait = ownWaits.find((wait) => wait.stream === "host");
  if (hostWait) return [...rows, { stream: "host", op: hostWait.op, text: `${hostWait.op} waits` }];
  const awaited = incident.waits.find((wait) => wait.on_rank === rank);
  return rows.length || !awaited ? rows : [{ stream: "host", text: awaited.on_op }];
}

const baselineOf = (row) => LINE * (row + 2);

function Box({ title, rows, isCulprit, top, height, width }) {
  const letters = Math.floor((width - 2 * PADDING) / LETTER);
  const streamLetters = Math.min(10, Math.max(...rows.map((row) => row.stream?.length ?? 0)));
  function line({ stream, text, style }, row) {
    const indent = stream ? streamLetters + 1 : 0;
    return html`
      ${stream && html`<text class="label" x=${PADDING} y=${baselineOf(row)}>${clip(stream, streamLetters)}</text>`}
      <text class=${style} x=${PADDING + indent * LETTER} y=${baselineOf(row)}>${clip(text, letters - indent)}<title>${text}</title></text>
    `;
  }
  return html`
    <g class=${isCulprit ? "culprit" : ""} transform="translate(${MARGIN} ${top})">
      <rect class="rank" width=${width} height=${height} rx="8" />
      <text class="title" x=${PADDING} y=${LINE}>${clip(title, letters - 2)}</text>
      ${rows.map(line)}
    </g>
  `;
}

/**
 * An arrow leaves the op's row and ends at a rank's title, so no head meets a tail.
 * Those that go down run on the right and those that go up on the left, which makes a cycle turn clockwise.
 */
function pathOf(wait, boxes, boxWidth) {
  const from = boxes.findIndex((box) => box.ranks.includes(wait.rank));
  const to = boxes.findIndex((box) => box.ranks.includes(wait.on_rank));
  if (from === to && boxes[from].ranks.length > 1) return null;
  const { rows, top } = boxes[from];
  const opRow = rows.findIndex((row) => row.op === wait.op);
  const startY = top + baselineOf(opRow < 0 ? rows.length - 1 : opRow) - 4;
  const endY = boxes[to].top + LINE - 5;

  const outward = to > from ? 1 : -1;
  const edge = to > from ? MARGIN + boxWidth : MARGIN;
  const lane = edge + outward * Math.min(MARGIN - 2, 18 + 4 * Math.abs(to - from));
  const corner = lane - outward * 6;
  const bend = outward * 6;
  return `M${edge},${startY} H${corner} Q${lane},${startY} ${lane},${startY + bend} V${endY - bend} Q${lane},${endY} ${corner},${endY} H${edge + outward * 4}`;
}
