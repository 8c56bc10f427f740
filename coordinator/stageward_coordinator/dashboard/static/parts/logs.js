// What the ranks have printed: the newest lines first in view, following as more come.

import { api } from "../api.js";
import { useLive } from "../live.js";
import { html, useLayoutEffect, useMemo, useRef, useState } from "../vendor/htm-preact.js";
import { count } from "../words.js";
import { Action, Card, Choice, Empty, Field, download } from "./basics.js";

const [MOST_KEPT, SHOWN_AT_FIRST] = [5000, 300];
const CONTROL_CODES = /\x1b(\[[0-?]*[ -/]*[@-~]|\][^\x07\x1b]*(\x07|\x1b\\)|[ -/]*[0-~])|[\x00-\x08\x0b-\x1f\x7f]/g;
const PROGRESS_BAR = /^(.*?)\s*\d+%\s*\|.*\|/;

/** What a terminal would show of a line, without its colours. */
export const plain = (text) => (text.split("\r").findLast(Boolean) ?? "").replace(CONTROL_CODES, "");

const written = ({ rank, text }) => `[rank ${rank}] ${text}\n`;

/** Of a progress bar that a rank prints again and again, this keeps only the last state. */
function withoutOldBars(lines) {
  const nextBar = new Map();
  return lines.toReversed().filter(({ rank, text }) => {
    const [label, later] = [PROGRESS_BAR.exec(text)?.[1], nextBar.get(rank)];
    if (text.trim()) nextBar.set(rank, label);
    return later === undefined || (label !== later && text.trim());
  }).reverse();
}

export function Logs({ id }) {
  const { data: lines = [] } = useLive(async (known = []) => {
    const more = await api(`jobs/${id}/logs?after=${known.at(-1)?.number ?? 0}`);
    return more.length ? [...known, ...more.map((line) => ({ ...line, text: plain(line.text) }))].slice(-MOST_KEPT) : known;
  });
  const [[rank, setRank], [search, setSearch], [shown, setShown]] = [useState(""), useState(""), useState(SHOWN_AT_FIRST)];
  const [heldAt, setHeldAt] = useState(null); // While someone reads further up, no line comes or goes.
  const box = useRef();
  const ranks = useMemo(() => [...new Set(lines.map((line) => line.rank))].sort((a, b) => a - b), [lines]);
  const found = useMemo(() => {
    const isWanted = (line) => [String(line.rank), ""].includes(rank) && line.text.toLowerCase().includes(search.toLowerCase());
    return withoutOldBars(lines.filter((line) => line.number <= (heldAt ?? Infinity))).filter(isWanted);
  }, [lines, rank, search, heldAt]);
  useLayoutEffect(() => void (heldAt === null && box.current?.scrollTo(0, box.current.scrollHeight)), [found]);

  if (!lines.length) return html`<${Card} title="Logs"><${Empty}>The ranks have printed nothing.<//><//>`;
  const hold = () => setHeldAt((at) => at ?? lines.at(-1).number);
  const onScroll = ({ target }) => target.scrollTop + target.clientHeight < target.scrollHeight - 4 && hold();
  const save = async () => download(`stageward-${id}.log`, lines.map(written).join(""));
  const dropped = lines[0].number - 1;
  return html`
    <${Card} title="Logs">
      <div class="row filters">
        <${Field} label="Search the logs"><input type="search" value=${search} onInput=${(event) => setSearch(event.target.value)} /><//>
        <${Choice} label="Rank" value=${rank} choose=${setRank} options=${[["", "All"], ...ranks.map((each) => [String(each), each])]} />
        <label><input type="checkbox" checked=${heldAt === null} onChange=${(event) => (event.target.checked ? setHeldAt(null) : hold())} /> Follow</label>
        <${Action} act=${save} forAnyone>Download the logs<//>
      </div>
      <p class="row muted">
        ${`The newest ${Math.min(shown, found.length).toLocaleString("en")} of ${count(found.length, "line")}.`}
        ${dropped > 0 && ` The coordinator no longer has the first ${dropped.toLocaleString("en")}.`}
        ${found.length > shown && html`<button onClick=${() => (hold(), setShown(MOST_KEPT))}>Show all</button>`}
      </p>
      <pre class="log" ref=${box} tabindex="0" onScroll=${onScroll} onPointerDown=${hold}>
        ${found.slice(-shown).map((line) => html`<span key=${line.number}>${written(line)}</span>`)}
      </pre>
    <//>
  `;
}
