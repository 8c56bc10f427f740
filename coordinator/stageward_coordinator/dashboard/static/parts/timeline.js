// A measured step above the predicted one, by rank and stream, on one scale.

import { api } from "../api.js";
import { useLive } from "../live.js";
import { html, useMemo } from "../vendor/htm-preact.js";
import { clip, duration, hasEnded } from "../words.js";
import { Card, Empty } from "./basics.js";
import { AtWidth } from "./width.js";

const EVERY_MS = 3000;
const MOST_LABELLED = 3000;
const NARROW = 600;
const TICK_ROOM = 90;
const LONGEST_LANE = 34;
const ROW = 20;
const AXIS = 20;
const RIGHT = 28;
const LETTER = 7.3;
const KINDS = { F: "Forward", B: "Backward", I: "Backward for the input", W: "Backward for the weights", other: "Transfer or collective" };

export function Timeline({ job }) {
  const { data } = useLive(async (known) => {
    const loaded = await api(`jobs/${job.id}/timeline`);
    return known && versionOf(known) === versionOf(loaded) ? known : loaded;
  }, [], EVERY_MS);
  const hasBars = data && data.measured.length + data.predicted.length > 0;
  const pictures = useMemo(() => hasBars && html`<${Pictures} ...${data} ranks=${job.ranks} />`, [data, job.ranks]);
  const lack = hasEnded(job) ? "None is kept for this job." : "It appears after the first steps.";
  return html`<${Card} title="Timeline of a step">${pictures || html`<${Empty}>${data && lack}<//>`}<//>`;
}

const versionOf = ({ step, by_rank, predicted }) => `${step} ${Object.keys(by_rank).length} ${predicted.length}`;

function barOf(owner, [, op, stream, start, end]) {
  const kind = /^\d+([FBIW])\d+$/.exec(op)?.[1] ?? "other";
  return { lane: `${owner} ${stream}`, op, start, end, kind };
}

function Pictures({ step, by_rank, predicted, ranks }) {
  const measured = Object.entries(by_rank).flatMap(([rank, rows]) => rows.map((row) => barOf(`rank ${rank}`, row)));
  const expected = predicted.map((row) => barOf(`pipeline rank ${row[0]}`, row));
  const bars = [...measured, ...expected];
  const length = Math.max(extent(measured).length, extent(expected).length);
  const longestLane = bars.reduce((longest, bar) => Math.max(longest, bar.lane.length), 0);
  const labelWidth = LETTER * (Math.min(longestLane, LONGEST_LANE) + 2);
  const kinds = Object.keys(KINDS).filter((kind) => bars.some((bar) => bar.kind === kind));
  const shown = Object.keys(by_rank).length;
  const title = `Step ${step}, measured${shown < ranks ? ` on ${shown} of ${ranks} ranks` : ""}`;
  function draw(width) {
    const frame = { length, width, labelWidth };
    return html`
      <${Picture} title=${title} bars=${measured} ...${frame} />
      <${Picture} title="Predicted" bars=${expected} ...${frame} />
    `;
  }
  return html`
    <p class="row legend">${kinds.map((kind) => html`<span><span class="swatch ${kind}" /> ${KINDS[kind]}</span>`)}</p>
    <${AtWidth} draw=${draw} />
  `;
}

function extent(bars) {
  const first = bars.reduce((low, bar) => Math.min(low, bar.start), Infinity);
  const last = bars.reduce((high, bar) => Math.max(high, bar.end), -Infinity);
  return { first, length: last - first };
}

/** On a narrow screen, each lane has its label above it. */
function Picture({ title, bars, length, width, labelWidth }) {
  if (!bars.length) return null;
  const left = width < NARROW ? LETTER : labelWidth;
  const labelHeight = width < NARROW ? ROW : 0;
  const laneHeight = labelHeight + ROW;
  const lanes = [...new Set(bars.map((bar) => bar.lane))].sort((a, b) => a.localeCompare(b, "en", { numeric: true }));
  const topOf = new Map(lanes.map((lane, row) => [lane, AXIS + row * laneHeight]));
  const own = extent(bars);
  const scale = (width - left - RIGHT) / length;
  const placed = bars.map((bar) => ({
    ...bar,
    x: left + (bar.start - own.first) * scale,
    y: topOf.get(bar.lane) + labelHeight,
    width: Math.max(1, (bar.end - bar.start) * scale),
  }));
  const height = AXIS + lanes.length * laneHeight;
  const tick = (seconds) => html`
    <g class="tick" transform="translate(${left + seconds * scale} 0)"><line y1="14" y2=${height} /><text y="11">${seconds ? duration(seconds) : "0"}</text></g>
  `;
  return html`
    <p class="muted">${`${title}: ${duration(own.length)} from the first op to the last`}</p>
    <svg class="timeline" width=${width} height=${height} role="img" aria-label=${title}>
      ${ticksUpTo(length, Math.max(3, (width - left) / TICK_ROOM)).map(tick)}
      ${lanes.map((lane) => html`<text class="lane" y=${topOf.get(lane) + 13}>${clip(lane, LONGEST_LANE)}</text>`)}
      ${placed.length > MOST_LABELLED ? [...Map.groupBy(placed, (bar) => bar.kind)].map(manyBars) : placed.map(labelledBar)}
    </svg>
  `;
}

function ticksUpTo(length, most) {
  const unit = 10 ** Math.floor(Math.log10(length / most));
  const stride = unit * [1, 2, 5, 10].find((digit) => length / (digit * unit) <= most);
  return Array.from({ length: Math.floor(length / stride) + 1 }, (_, at) => at * stride);
}

function labelledBar({ op, kind, start, end, x, y, width }) {
  const label = kind !== "other" && [op, kind].find((text) => width > LETTER * text.length + 3);
  return html`
    <rect class=${kind} x=${x} y=${y} width=${width} height=${ROW - 3} rx="2"><title>${`${op}: ${duration(end - start)}`}</title></rect>
    ${label && html`<text class="op" x=${x + 2} y=${y + 13}>${label}</text>`}
  `;
}

const manyBars = ([kind, bars]) => html`<path class=${kind} d=${bars.map(({ x, y, width }) => `M${x},${y}h${width}v${ROW - 3}h${-width}z`).join("")} />`;
