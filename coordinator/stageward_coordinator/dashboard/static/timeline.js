// A measured step above the predicted one, by rank and stream, on one scale.

import { empty, h, svg } from "./dom.js";
import { duration } from "./words.js";

const [LEFT, WIDTH, ROW] = [190, 910, 17];

export function timelines({ step, measured, predicted }) {
  const extent = (rows) => rows.reduce(([low, high], row) => [Math.min(low, row[3]), Math.max(high, row[4])], [Infinity, -Infinity]);
  const length = (rows) => (rows.length ? extent(rows)[1] - extent(rows)[0] : 0);
  const scale = WIDTH / Math.max(length(measured), length(predicted));
  const draw = (title, rows) =>
    rows.length > 0 && [h("p", { class: "muted" }, `${title}: ${duration(length(rows))} from the first op to the last`), picture(title, rows, extent(rows)[0], scale)];
  const both = [draw(`Step ${step}, measured`, measured), draw("Predicted", predicted)];
  const body = both.some(Boolean) ? h("div", { class: "scroll", tabindex: 0 }, both) : empty("It appears after the first steps.");
  return [h("h2", {}, "Timeline of a step"), body];
}

function picture(title, rows, origin, scale) {
  const laneOf = ([rank, , stream]) => `rank ${rank} ${stream}`;
  const lanes = [...new Set(rows.map(laneOf))].sort((a, b) => a.localeCompare(b, "en", { numeric: true }));
  const bars = rows.map((row) => {
    const [, op, , start, end] = row;
    const [x, y, width] = [LEFT + (start - origin) * scale, lanes.indexOf(laneOf(row)) * ROW, Math.max(1, (end - start) * scale)];
    const action = /^\d+([FBIW])\d+$/.exec(op)?.[1];
    const label = action && (width > 6.5 * op.length + 3 ? op : width > 9 && action);
    return [
      svg("rect", { x, y, width, height: ROW - 3, rx: 2, class: action }, svg("title", {}, `${op}: ${duration(end - start)}`)),
      label && svg("text", { x: x + 2, y: y + 11, class: "op" }, label),
    ];
  });
  const names = lanes.map((lane, index) => svg("text", { x: 0, y: index * ROW + 11 }, lane.slice(0, 30), svg("title", {}, lane)));
  return svg("svg", { class: "timeline", viewBox: `0 0 ${LEFT + WIDTH} ${lanes.length * ROW}`, role: "img", "aria-label": title }, names, bars);
}
