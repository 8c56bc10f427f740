// An incident as a picture: a box for each rank with its streams, and an arrow for each wait.

import { html } from "../vendor/htm-preact.js";

const [WIDTH, LINE, GAP, MOST] = [310, 22, 14, 8];

export function Waits({ incident }) {
  const involved = new Set([incident.rank, ...incident.waits.flatMap((wait) => [wait.rank, wait.on_rank])]);
  involved.delete(null);
  const ranks = [...involved].slice(0, MOST); // The culprit comes first.
  const waits = incident.waits.filter((wait) => ranks.includes(wait.rank) && ranks.includes(wait.on_rank));
  const rowAt = new Map();
  let top = 2;

  const boxes = ranks.map((rank) => {
    const isCulprit = rank === incident.rank || incident.kind === "deadlock";
    const rows = incident.streams.filter((state) => state.rank === rank).sort((a, b) => a.stream.localeCompare(b.stream));
    const hostWait = waits.find((wait) => wait.rank === rank && wait.stream === "host");
    if (hostWait || !rows.length) rows.push({ stream: "host", op: hostWait?.op ?? incident.phase, running: true });
    const mark = !isCulprit ? "" : incident.kind === "deadlock" ? "  ↻ in the cycle" : "  ✕ culprit";
    const node = incident.node_of_rank[rank] ? ` on ${clip(incident.node_of_rank[rank], 12)}` : "";
    const [y, height] = [top, LINE * (rows.length + 1) + 14];
    rowAt.set(`${rank}`, top + 16);
    top += height + GAP;
    const lines = rows.map(({ stream, op, running }, row) => {
      const lineY = y + LINE * (row + 2);
      const isWaiting = waits.some((wait) => wait.rank === rank && wait.op === op);
      const state = !op ? "not begun" : !running ? `${op} done` : `${op} ${isWaiting ? "waits" : incident.ops.includes(op) ? "stalled" : "started"}`;
      rowAt.set(`${rank} ${op}`, lineY - 4);
      return html`
        <text class="label" x="14" y=${lineY}>${clip(stream, 10)}</text>
        <text class=${running ? "" : "label"} x="100" y=${lineY}>${clip(state, 26)}<title>${state}</title></text>
      `;
    });
    return html`
      <g class=${isCulprit ? "culprit" : ""}>
        <rect class="rank" x="2" y=${y} width=${WIDTH} height=${height} rx="8" />
        <text class="title" x="14" y=${y + LINE}>${`Rank ${rank}${node}${mark}`}</text>
        ${lines}
      </g>
    `;
  });

  const arrows = waits.map((wait, index) => {
    const [from, to] = [[wait.rank, wait.op], [wait.on_rank, wait.on_op]].map(([rank, op]) => rowAt.get(`${rank} ${op}`) ?? rowAt.get(`${rank}`));
    const bend = WIDTH + 45 + 14 * (index % 4);
    return html`<path class="arrow" d="M${WIDTH + 4},${from} C${bend},${from} ${bend},${to} ${WIDTH + 10},${to}" marker-end="url(#head)" />`;
  });
  return html`
    <svg class="waits" viewBox="0 0 ${WIDTH + 75} ${top - GAP + 2}" role="img" aria-label="The ranks, their streams, and who waits for whom">
      <marker id="head" viewBox="0 0 8 8" refX="5" refY="4" markerWidth="5" markerHeight="5" orient="auto"><path d="M0,0 L8,4 L0,8 z" /></marker>
      ${boxes}${arrows}
    </svg>
    ${involved.size > MOST && html`<p class="muted">More ranks wait behind these.</p>`}
  `;
}

const clip = (text, length) => (text.length > length ? `${text.slice(0, length - 1)}…` : text);
