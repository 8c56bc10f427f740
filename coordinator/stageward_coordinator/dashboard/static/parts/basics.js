// The small pieces that all pages are made of. Text only ever becomes text nodes, never markup.

import { Unreachable, root } from "../api.js";
import { Frame, refresh, useMayAct } from "../live.js";
import { html, useContext, useEffect, useLayoutEffect, useRef, useState } from "../vendor/htm-preact.js";
import { linkTo, sentence } from "../words.js";

const TIME_TO_READ_MS = 2000;

// A state always has a sign and a word besides its colour.
const STATES = {
  queued: ["plain", "○"], running: ["info", "▶"], recovering: ["warn", "↻"], stopping: ["warn", "■"],
  succeeded: ["good", "✓"], failed: ["bad", "✕"], stopped: ["plain", "■"],
  ready: ["good", "✓"], draining: ["plain", "↓"], drained: ["plain", "■"],
  reconnecting: ["warn", "↻"], silent: ["bad", "✕"], quarantined: ["bad", "!"],
  live: ["good", "●"], stale: ["bad", "✕"], read_only: ["plain", "◎", "Read-only"],
};

export function Badge({ state }) {
  const [tone, sign, word = sentence(state)] = STATES[state];
  return html`<span class="badge ${tone}">${`${sign} ${word}`}</span>`;
}

export const Card = ({ title, aside, children }) => html`
  <section class="card" aria-label=${title}>
    <div class="row heading"><h2 class="grow">${title}</h2>${aside}</div>
    ${children}
  </section>
`;

export const Empty = ({ children }) => html`<p class="empty">${children}</p>`;
export const Block = ({ children }) => html`<pre tabindex="0">${children}</pre>`;
export const NotFound = ({ children }) => html`<div class="card"><h1>Not found</h1><p>${children}</p><a href=${root}>Go to the overview</a></div>`;

/** Names need not differ, so the id always stands beside one. */
export const JobLink = ({ id, name }) => html`<a href=${linkTo(id)}>${name}</a> <code class="muted">${id}</code>`;

/** `columns` maps each heading to a function that makes its cell of an item. */
export function Table({ items, keyOf, columns }) {
  const cells = (item) => Object.entries(columns).map(([heading, cell]) => html`<td data-label=${heading}>${cell(item)}</td>`);
  return html`
    <table>
      <thead><tr>${Object.keys(columns).map((heading) => html`<th>${heading}</th>`)}</tr></thead>
      <tbody>${items.map((item) => html`<tr key=${keyOf(item)}>${cells(item)}</tr>`)}</tbody>
    </table>
  `;
}

/** A block that opens at its end, as a log does. */
export function Tail({ children }) {
  const block = useRef();
  useLayoutEffect(() => block.current.scrollTo(0, block.current.scrollHeight), []);
  return html`<pre ref=${block} tabindex="0">${children}</pre>`;
}

export function Facts({ of }) {
  const known = Object.entries(of).filter(([, value]) => value !== null && value !== undefined);
  return html`<dl class="facts">${known.map(([name, value]) => html`<div key=${name}><dt>${name}</dt><dd>${value}</dd></div>`)}</dl>`;
}

/** A button that tells its failure beside it. A double click counts once, whatever has come under the pointer meanwhile. */
export function Action({ act, forAnyone, children }) {
  const [{ isBusy, failure }, setState] = useState({});
  const { isStale } = useContext(Frame);
  const isAllowed = useMayAct() || forAnyone;
  useEffect(() => {
    if (!(failure instanceof Unreachable) || isStale) return;
    const timer = setTimeout(() => setState({}), TIME_TO_READ_MS); // That it did not answer holds no longer.
    return () => clearTimeout(timer);
  }, [failure, isStale]);
  async function onClick(event) {
    if (isBusy || event.detail > 1) return;
    setState({ isBusy: true });
    try {
      await act();
      setState({});
    } catch (error) {
      setState({ failure: error });
    }
    refresh();
  }
  return html`
    <span>
      <button disabled=${!isAllowed} title=${isAllowed ? undefined : "Your token is read-only."} onClick=${onClick}>${children}</button>
      <span class="muted" role="status">${failure && ` ${failure.message || "The coordinator did not answer."}`}</span>
    </span>
  `;
}

export const Field = ({ label, children }) => html`<label class="field"><span class="muted">${label}</span>${children}</label>`;

/** `options` maps each value to its words. */
export const Choice = ({ label, value, options, choose }) => html`
  <${Field} label=${label}>
    <select aria-label=${label} onChange=${(event) => choose(event.target.value)}>
      ${options.map(([each, words]) => html`<option key=${each} value=${each} selected=${each === (value ?? "")}>${words}</option>`)}
    </select>
  <//>
`;

export function download(name, text) {
  const href = URL.createObjectURL(new Blob([text]));
  Object.assign(document.createElement("a"), { href, download: name }).click();
}
