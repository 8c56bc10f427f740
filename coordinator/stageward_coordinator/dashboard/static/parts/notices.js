// A list of notices that a person works through. Each keeps its place, and one that is new comes after its like.

import { html, useRef, useState } from "../vendor/htm-preact.js";

const FEW = 10;

/**
 * Each of the `notices` has a `key`, a `view`, and perhaps `isAcknowledged` and a `priority`.
 * Of a long list only the first few open ones are shown, and the next as each is acknowledged.
 */
export function Notices({ notices }) {
  const [showsAll, setShowsAll] = useState(false);
  const keysAtFirst = useRef(new Set(notices.map((notice) => notice.key))).current;
  const shownKeys = useRef([]);

  const byKey = new Map(notices.map((notice) => [notice.key, notice]));
  const shown = shownKeys.current.filter((key) => byKey.has(key)).map((key) => byKey.get(key));
  const waiting = notices.filter((notice) => !shown.includes(notice));
  for (const notice of waiting.sort(openFirst)) {
    const isNew = !keysAtFirst.has(notice.key);
    if (showsAll || isNew || hasRoom(shown, notice)) shown.push(notice);
  }
  shown.sort((a, b) => (b.priority ?? 0) - (a.priority ?? 0));
  shownKeys.current = shown.map((notice) => notice.key);

  const hidden = notices.length - shown.length;
  return html`
    <div>${shown.map(({ key, view }) => html`<div key=${key}>${view}</div>`)}</div>
    ${hidden > 0 && html`<p><button onClick=${() => setShowsAll(true)}>${`Show ${hidden} more`}</button></p>`}
  `;
}

const openFirst = (a, b) => Boolean(a.isAcknowledged) - Boolean(b.isAcknowledged);

function hasRoom(shown, notice) {
  const rivals = notice.isAcknowledged ? shown : shown.filter((other) => !other.isAcknowledged);
  return rivals.length < FEW;
}
