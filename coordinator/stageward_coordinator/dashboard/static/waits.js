// An incident as a picture: a box for each rank with its streams, and an arrow for each wait.

import { h, svg } from "./dom.js";

const [WIDTH, LINE, GAP, MOST] = [310, 22, 14, 8];

export function waitsPicture(incident) {
  const involved = new Set([incident.rank, ...incident.waits.flatMap((wait) => [wait.rank, wait.on_rank])]);
  involved.delete(null);
  const ranks = [...involved].slice(0, MOST).sort((a, b) => a - b);
  const waits = incident.waits.filter((wait) => ranks.includes(wait.rank) && ranks.includes(wait.on_rank));
  const rowAt = new Map();
  let top = 2;

  const boxes = ranks.map((rank) => {
    const isCulprit = rank === incident.rank || incident.kind === "deadlock";
    const rows = incident.streams.filter((state) => state.rank === rank).sort((a, b) => a.stream.localeCompare(b.stream));
    const hostWait = waits.find((wait) => wait.rank === rank && wait.stream === "host");
    if (hostWait || !rows.length) rows.push({ stream: "host", op: hostWait?.op ?? incident.phase, running: true });
    const mark = incident.kind === "deadlock" ? "  ↻ in the cycle" : "  ✕ culprit";
    const height = LINE * (rows.length + 1) + 14;
    rowAt.set(`${rank}`, top + 16);
    const lines = rows.map(({ stream, op, running }, row) => {
      const y = top + LINE * (row + 2);
      const isWaiting = waits.some((wait) => wait.rank === rank && wait.op === op);
      const state = !op ? "not begun" : !running ? `${op} done` : `${op} ${isWaiting ? "waits" : incident.ops.includes(op) ? "stalled" : "started"}`;
      rowAt.set(`${rank} ${op}`, y - 4);
      return [
        svg("text", { x: 14, y, class: "label" }, clip(stream, 10)),
        svg("text", { x: 100, y, class: running ? "" : "label" }, clip(state, 26), svg("title", {}, state)),
      ];
    });
    const frame = svg("rect", { class: "rank", x: 2, y: top, width: WIDTH, height, rx: 8 });
    const title = svg("text", { class: "title", x: 14, y: top + LINE }, `Rank ${rank}${isCulprit ? mark : ""}`);
    top += height + GAP;
    return svg("g", { class: isCulprit ? "culprit" : "" }, frame, title, lines);
  });

  const arrows = waits.map((wait, index) => {
    const [from, to] = [[wait.rank, wait.op], [wait.on_rank, wait.on_op]].map(([rank, op]) => rowAt.get(`${rank} ${op}`) ?? rowAt.get(`${rank}`));
    const bend = WIDTH + 45 + 14 * (index % 4);
    return svg("path", { class: "arrow", d: `M${WIDTH + 4},${from} C${bend},${from} ${bend},${to} ${WIDTH + 10},${to}`, "marker-end": "url(#head)" });
  });
  const head = svg("marker", { id: "head", viewBox: "0 0 8 8", refX: 5, refY: 4, markerWidth: 5, markerHeight: 5, orient: "auto" }, svg("path", { d: "M0,0 L8,4 L0,8 z" }));
  const picture = svg("svg", { class: "waits", viewBox: `0 0 ${WIDTH + 75} ${top - GAP + 2}`, role: "img", "aria-label": "The ranks, their streams, and who waits for whom" }, head, boxes, arrows);
  picture.style.maxWidth = `${WIDTH + 130}px`;
  const told = waits.map((wait) => h("p", { class: "muted" }, `Rank ${wait.rank}: ${wait.op} waits for ${wait.on_op} on rank ${wait.on_rank}.`));
  return [picture, told, involved.size > MOST && h("p", { class: "muted" }, "More ranks wait behind these.")];
}

const clip = (text, length) => (text.length > length ? `${text.slice(0, length - 1)}…` : text);
