// The buttons that go through a list which comes a page at a time, newest first.

import { html } from "../vendor/htm-preact.js";

/**
 * In the `query`, `after` is the key that ended the page before, and `via` lists the keys that ended those before it.
 * `last` is the key that ends this page.
 */
export function Pager({ query, turn, last, hasMore }) {
  const passed = [...(query.via?.split(",") ?? []), query.after].filter(Boolean);
  const goPast = (keys) => turn({ after: keys.at(-1), via: keys.slice(0, -1).join(",") });
  const hasOlder = hasMore && !passed.includes(last);
  return html`
    <p class="row">
      ${passed.length > 0 && html`<button key="newest" onClick=${() => goPast([])}>Newest</button>`}
      ${passed.length > 0 && html`<button key="newer" onClick=${() => goPast(passed.slice(0, -1))}>Newer</button>`}
      ${hasOlder && html`<button key="older" onClick=${() => goPast([...passed, last])}>Older</button>`}
    </p>
  `;
}
