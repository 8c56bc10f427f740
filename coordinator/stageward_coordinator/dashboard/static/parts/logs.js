// What the ranks have printed: the newest lines first in view, following as more come.

import { api } from "../api.js";
import { useLive } from "../live.js";
import { html, useLayoutEffect, useMemo, useRef, useState } from "../vendor/htm-preact.js";
import { count, whole } from "../words.js";
import { Action, Card, Choice, Empty, Field, download } from "./basics.js";
import { plain } from "./terminal.js";

const MOST_KEPT = 5000;
const SHOWN_AT_FIRST = 300;

const written = ({ rank, text }) => `[rank ${rank}] ${text}\n`;

/** Returns the newest lines, and any older ones that are in one of the lists `inUse`. */
function useLines(id, inUse) {
  const { data = [] } = useLive(async (known = []) => {
    const more = await api(`jobs/${id}/logs?after=${known.at(-1)?.number ?? 0}`);
    if (!more.length) return known;
    const lines = [...known, ...more.map((line) => ({ ...line, text: plain(line.text) }))];
    const used = new Set(Object.values(inUse).flatMap((list) => list.slice(-MOST_KEPT)));
    return lines.filter((line, at) => at >= lines.length - MOST_KEPT || used.has(line));
  });
  return data;
}

const ofRank = (lines, rank) => (rank === "" ? lines : lines.filter((line) => line.rank === Number(rank)));
const find = (lines, search) => lines.filter((line) => line.text.toLowerCase().includes(search.toLowerCase()));

export function Logs({ id }) {
  const inUse = useRef({ found: [], lastHeld: [] }).current;
  const lines = useLines(id, inUse);
  const [rank, setRank] = useState("");
  const [search, setSearch] = useState("");
  const [mostShown, setMostShown] = useState(SHOWN_AT_FIRST);
  const [held, setHeld] = useState(null); // While someone reads further up, no line comes or goes.
  const box = useRef();
  const ranks = useMemo(() => [...new Set(lines.map((line) => line.rank))].sort((a, b) => a - b), [lines]);
  const found = useMemo(() => find(ofRank(lines, rank), search), [lines, rank, search]);
  inUse.found = found;
  useLayoutEffect(() => {
    if (!held) box.current?.scrollTo(0, box.current.scrollHeight);
  }, [found, held]);
  if (!lines.length) return html`<${Card} title="Logs"><${Empty}>No printed lines are kept for this job.<//><//>`;

  function hold() {
    inUse.lastHeld = held ?? found;
    setHeld(inUse.lastHeld);
  }
  function follow() {
    setHeld(null);
    setMostShown(SHOWN_AT_FIRST);
  }
  const andFollow = (set) => (value) => {
    set(value);
    follow();
  };
  function onScroll({ target }) {
    if (target.scrollTop + target.clientHeight < target.scrollHeight - 4) hold();
  }
  function showAll() {
    hold();
    setMostShown(Infinity);
  }
  const save = async () => download(`stageward-${id}${rank && `-rank-${rank}`}.log`, ofRank(lines, rank).map(written).join(""));

  const listed = held ?? found;
  const shown = listed.slice(-mostShown);
  const hasNewer = found.at(-1) !== listed.at(-1);
  const dropped = lines.at(-1).number - lines.length;
  return html`
    <${Card} title="Logs">
      <div class="row filters">
        <${Field} label="Search the logs">
          <input type="search" value=${search} onInput=${(event) => andFollow(setSearch)(event.target.value)} />
        <//>
        <${Choice} label="Rank" value=${rank} choose=${andFollow(setRank)} options=${[["", "All"], ...ranks.map((each) => [String(each), each])]} />
        <label><input type="checkbox" checked=${!held} onChange=${held ? follow : hold} /> Follow</label>
        <${Action} act=${save} forAnyone>Download the logs<//>
      </div>
      <p class="row muted">
        ${`The ${hasNewer ? "last" : "newest"} ${whole(shown.length)} of ${count(listed.length, "line")}.`}
        ${dropped > 0 && ` No longer kept: ${count(dropped, "earlier line")}.`}
        ${shown.length < listed.length && html`<button onClick=${showAll}>Show all</button>`}
      </p>
      <pre class="log" ref=${box} tabindex="0" onScroll=${onScroll} onPointerDown=${hold}>
        ${shown.map((line) => html`<span key=${line.number}>${written(line)}</span>`)}
      </pre>
      ${hasNewer && html`<p><button onClick=${follow}>Go to the newer lines</button></p>`}
    <//>
  `;
}
