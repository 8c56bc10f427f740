// Metrics over the steps, with a mark at each incident.

import { html, useEffect, useRef } from "../vendor/htm-preact.js";
import { linkTo, number, sentence } from "../words.js";
import { Card } from "./basics.js";

const HEIGHT = 170;
const FEW_NAMED = 4;
const TONES = ["accent", "warn"];
/** The incidents that bear on the loss itself. */
const MARKS = {
  loss_spike: { tone: "warn", sign: "▲" },
  silent_corruption: { tone: "bad", sign: "◆" },
  copy_mismatch: { tone: "bad", sign: "◆" },
};
const OTHER_MARK = { tone: "muted", sign: "" };

/** `series` maps keys of the `steps` to their labels. `incidents` are newest first. */
export function Chart({ title, series, steps, incidents }) {
  const holder = useRef();
  const plot = useRef();
  const keys = Object.keys(series);
  useEffect(() => {
    const made = new uPlot(optionsFor(series), [[], ...keys.map(() => [])], holder.current);
    plot.current = made;
    const resizing = new ResizeObserver(([{ contentRect }]) => made.setSize({ width: contentRect.width, height: HEIGHT }));
    resizing.observe(holder.current);
    return () => {
      resizing.disconnect();
      made.destroy();
    };
  }, [keys.join()]);
  useEffect(() => {
    plot.current.incidents = incidents;
    plot.current.setData(["step", ...keys].map((key) => steps.map((line) => line[key] ?? null)));
  }, [keys.join(), steps, incidents[0]?.index, colour("accent")]);
  return html`<${Card} title=${title}><div ref=${holder} />${series.loss && html`<${NamedMarks} incidents=${incidents} />`}<//>`;
}

function NamedMarks({ incidents }) {
  const marked = incidents.filter((incident) => incident.kind in MARKS);
  const named = ({ kind, step, job, index }) => html`
    <p class="legend">
      <span class="toned ${MARKS[kind].tone}">${MARKS[kind].sign}</span> <a href=${linkTo(job, index)}>${`${sentence(kind)} in step ${step}`}</a>
    </p>
  `;
  return html`
    ${marked.slice(0, FEW_NAMED).map(named)}
    ${marked.length > FEW_NAMED && html`<p class="legend muted">Earlier ones are among the job's incidents.</p>`}
  `;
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
  const { ctx, bbox, incidents = [] } = plot;
  const colours = Object.fromEntries(["warn", "bad", "muted"].map((tone) => [tone, colour(tone)]));
  ctx.save();
  ctx.setLineDash([4, 4]);
  ctx.font = `${13 * devicePixelRatio}px system-ui`;
  ctx.textAlign = "center";
  ctx.textBaseline = "bottom";
  for (const { kind, step } of incidents) {
    const x = Math.round(plot.valToPos(step, "x", true));
    if (x < bbox.left - 1 || x > bbox.left + bbox.width + 1) continue;
    const { tone, sign } = MARKS[kind] ?? OTHER_MARK;
    ctx.strokeStyle = colours[tone];
    ctx.fillStyle = colours[tone];
    ctx.stroke(new Path2D(`M${x},${bbox.top} v${bbox.height}`));
    ctx.fillText(sign, x, bbox.top);
  }
  ctx.restore();
}
