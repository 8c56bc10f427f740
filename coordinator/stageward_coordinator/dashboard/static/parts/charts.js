// Metrics over the steps, with a dashed line at each incident.

import { html, useEffect, useRef } from "../vendor/htm-preact.js";
import { number } from "../words.js";
import { Card } from "./basics.js";

const HEIGHT = 170;
const TONES = ["accent", "warn"];

/** `series` maps keys of the `steps` to their labels. `marks` are the steps of the incidents. */
export function Chart({ title, series, steps, marks }) {
  const [holder, plot] = [useRef(), useRef()];
  const keys = Object.keys(series);
  useEffect(() => {
    const made = (plot.current = new uPlot(optionsFor(series), [[], ...keys.map(() => [])], holder.current));
    const resizing = new ResizeObserver(([{ contentRect }]) => made.setSize({ width: contentRect.width, height: HEIGHT }));
    resizing.observe(holder.current);
    return () => (resizing.disconnect(), made.destroy());
  }, [keys.join()]);
  useEffect(() => {
    plot.current.marks = marks;
    plot.current.setData(["step", ...keys].map((key) => steps.map((line) => line[key] ?? null)));
  }, [keys.join(), steps, marks.join(), colour("accent")]);
  return html`<${Card} title=${title}><div ref=${holder} /><//>`;
}

function optionsFor(series) {
  const axis = { stroke: () => colour("muted"), grid: { stroke: () => colour("line"), width: 1 }, ticks: { show: false } };
  const wholeSteps = [0, 1, 2, 3, 4, 5, 6, 7].flatMap((power) => [1, 2, 5].map((digit) => digit * 10 ** power));
  const line = (label, at) => ({ label, stroke: () => colour(TONES[at]), width: 1.5, spanGaps: true, value: (_, value) => number(value) ?? "–" });
  return {
    width: 280,
    height: HEIGHT,
    scales: { x: { time: false } },
    axes: [{ ...axis, size: 26, incrs: wholeSteps }, { ...axis, size: 58, values: (_, ticks) => ticks.map(compact) }],
    series: [{ label: "Step" }, ...Object.values(series).map(line)],
    hooks: { draw: [markIncidents] },
  };
}

const compact = (value) => value?.toLocaleString("en", { notation: value && Math.abs(value) < 1e-3 ? "scientific" : "compact", maximumSignificantDigits: 3 });

/** A canvas knows nothing of style sheets, so this asks what a colour comes to in the present theme. */
function colour(name) {
  const probe = document.body.appendChild(document.createElement("span"));
  probe.style.color = `var(--${name})`;
  const { color } = getComputedStyle(probe);
  probe.remove();
  return color;
}

function markIncidents(plot) {
  const { ctx, bbox, marks = [] } = plot;
  ctx.save();
  ctx.strokeStyle = colour("bad");
  ctx.setLineDash([4, 4]);
  ctx.beginPath();
  for (const x of marks.map((step) => plot.valToPos(step, "x", true)).filter((x) => x >= bbox.left)) {
    ctx.moveTo(x, bbox.top);
    ctx.lineTo(x, bbox.top + bbox.height);
  }
  ctx.stroke();
  ctx.restore();
}
