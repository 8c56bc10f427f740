// A metric over the steps, with a dashed line at each incident.

import { h } from "./dom.js";
import { number } from "./words.js";

function colour(name) {
  const probe = document.body.appendChild(h("span"));
  probe.style.color = `var(--${name})`;
  const { color } = getComputedStyle(probe);
  probe.remove();
  return color;
}

export function chart(title, key, label) {
  const holder = h("div");
  const element = h("section", { class: "card" }, h("h2", {}, title), holder);
  let incidentSteps = [];
  let drawn;
  const axis = { stroke: () => colour("muted"), grid: { stroke: () => colour("line"), width: 1 }, ticks: { show: false } };
  const options = {
    width: 280,
    height: 170,
    scales: { x: { time: false } },
    axes: [{ ...axis, size: 26, incrs: [0, 1, 2, 3, 4, 5, 6, 7].flatMap((n) => [1, 2, 5].map((m) => m * 10 ** n)) }, { ...axis, size: 58, values: (_, ticks) => ticks.map(compact) }],
    series: [{ label: "Step" }, { label, stroke: () => colour("accent"), width: 1.5, spanGaps: true, value: (_, value) => number(value) ?? "–" }],
    hooks: { draw: [(plot) => markIncidents(plot, incidentSteps)] },
  };
  const plot = new uPlot(options, [[], []], holder);
  new ResizeObserver(() => plot.setSize({ width: holder.clientWidth, height: options.height })).observe(holder);
  element.show = (steps, incidents) => {
    const state = [steps.length, steps.at(-1)?.step, incidents.length, colour("accent")].join();
    element.hidden = !steps.length;
    if (state === drawn) return;
    drawn = state;
    incidentSteps = incidents.map((incident) => incident.step);
    plot.setData([steps.map((line) => line.step), steps.map((line) => line[key])]);
  };
  return element;
}

const compact = (value) => value?.toLocaleString("en", { notation: "compact", maximumSignificantDigits: 3 });

function markIncidents(plot, steps) {
  const { ctx, bbox } = plot;
  ctx.save();
  ctx.strokeStyle = colour("bad");
  ctx.setLineDash([4, 4]);
  ctx.beginPath();
  for (const x of steps.map((step) => plot.valToPos(step, "x", true))) {
    ctx.moveTo(x, bbox.top);
    ctx.lineTo(x, bbox.top + bbox.height);
  }
  ctx.stroke();
  ctx.restore();
}
