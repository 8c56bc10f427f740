// A measured step above the predicted one, by rank and stream, on one scale.

import { api } from "../api.js";
import { useLive } from "../live.js";
import { html, useMemo } from "../vendor/htm-preact.js";
import { duration } from "../words.js";
import { Card, Empty } from "./basics.js";

const [LEFT, WIDTH, ROW, AXIS, EVERY_MS, MOST_LABELLED] = [210, 890, 17, 18, 3000, 3000];
const KINDS = { F: "Forward", B: "Backward", I: "Backward for the input", W: "Backward for the weights", other: "Transfer or collective" };

export function Timeline({ id, ranks }) {
  const { data } = useLive(async (known) => {
    const loaded = await api(`jobs/${id}/timeline`);
    const isSame = known?.step === loaded.step && Object.keys(known.by_rank).length === Object.keys(loaded.by_rank).length;
    return isSame && known.predicted.length === loaded.predicted.length ? known : loaded;
  }, [], EVERY_MS);
  const pictures = useMemo(() => data && (data.measured.length > 0 || data.predicted.length > 0) && html`<${Pictures} ...${data} ranks=${ranks} />`, [data, ranks]);
  return html`<${Card} title="Timeline of a step">${pictures || html`<${Empty}>It appears after the first steps.<//>`}<//>`;
}

function Pictures({ step, by_rank, predicted, ranks }) {
  const barOf = (owner) => ([, op, stream, start, end]) => ({ lane: `${owner} ${stream}`, op, start, end, kind: /^\d+([FBIW])\d+$/.exec(op)?.[1] ?? "other" });
  const measured = Object.entries(by_rank).flatMap(([rank, rows]) => rows.map(barOf(`rank ${rank}`)));
  const expected = predicted.map((row) => barOf(`pipeline rank ${row[0]}`)(row));
  const length = Math.max(...[measured, expected].filter((bars) => bars.length).map((bars) => extent(bars).length));
  const kinds = new Set([...measured, ...expected].map((bar) => bar.kind));
  const shown = Object.keys(by_rank).length;
  return html`
    <p class="row legend">${Object.entries(KINDS).map(([kind, words]) => kinds.has(kind) && html`<span><span class="swatch ${kind}" /> ${words}</span>`)}</p>
    <div class="scroll" tabindex="0" role="group" aria-label="The timelines">
      <${Picture} title="Step ${step}, measured${shown < ranks ? ` on ${shown} of ${ranks} ranks` : ""}" bars=${measured} length=${length} />
      <${Picture} title="Predicted" bars=${expected} length=${length} />
    </div>
  `;
}

function extent(bars) {
  const [first, last] = bars.reduce(([low, high], bar) => [Math.min(low, bar.start), Math.max(high, bar.end)], [Infinity, -Infinity]);
  return { first, length: last - first };
}

function Picture({ title, bars, length }) {
  if (!bars.length) return null;
  const lanes = [...new Set(bars.map((bar) => bar.lane))].sort((a, b) => a.localeCompare(b, "en", { numeric: true }));
  const [own, scale, rowOf] = [extent(bars), WIDTH / length, new Map(lanes.map((lane, row) => [lane, AXIS + row * ROW]))];
  const placed = bars.map((bar) => ({ ...bar, x: LEFT + (bar.start - own.first) * scale, y: rowOf.get(bar.lane), width: Math.max(1, (bar.end - bar.start) * scale) }));
  const height = AXIS + lanes.length * ROW;
  const tick = (seconds) => html`
    <g class="tick" transform="translate(${LEFT + seconds * scale} 0)"><line y1="12" y2=${height} /><text y="9">${seconds ? duration(seconds) : "0"}</text></g>
  `;
  return html`
    <p class="muted">${`${title}: ${duration(own.length)} from the first op to the last`}</p>
    <svg class="timeline" viewBox="0 0 ${LEFT + WIDTH + 20} ${height}" role="img" aria-label=${title}>
      ${ticksUpTo(length).map(tick)}
      ${lanes.map((lane) => html`<text class="lane" y=${rowOf.get(lane) + 11}>${lane.slice(0, 34)}</text>`)}
      ${placed.length > MOST_LABELLED ? [...Map.groupBy(placed, (bar) => bar.kind)].map(manyBars) : placed.map(labelledBar)}
    </svg>
  `;
}

function ticksUpTo(length) {
  const stride = [1, 2, 5, 10].map((digit) => digit * 10 ** Math.floor(Math.log10(length / 8))).find((each) => length / each <= 8);
  return Array.from({ length: Math.floor(length / stride) + 1 }, (_, at) => at * stride);
}

function labelledBar({ op, kind, start, end, x, y, width }) {
  const label = kind !== "other" && (width > 6.5 * op.length + 3 ? op : width > 9 && kind);
  return html`
    <rect class=${kind} x=${x} y=${y} width=${width} height=${ROW - 3} rx="2"><title>${`${op}: ${duration(end - start)}`}</title></rect>
    ${label && html`<text class="op" x=${x + 2} y=${y + 11}>${label}</text>`}
  `;
}

const manyBars = ([kind, bars]) => html`<path class=${kind} d=${bars.map(({ x, y, width }) => `M${x},${y}h${width}v${ROW - 3}h${-width}z`).join("")} />`;
