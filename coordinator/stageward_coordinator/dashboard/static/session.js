// Signing in, by a link or by the form.

import { SignedOut, api, token } from "./api.js";
import { html, useEffect, useRef } from "./vendor/htm-preact.js";

/** Returns the session, after taking a link's token out of the address. A fragment never reaches a server's logs. */
export async function signInByLink() {
  const linked = new URLSearchParams(location.hash.slice(1)).get("token");
  if (linked) {
    if (await isWorthKeeping(linked)) token.set(linked);
    history.replaceState(null, "", location.pathname + location.search);
  }
  return api("session");
}

/** A link never takes rights away. Without a sign-in even a bad token is kept, so that the form says that it was refused. */
async function isWorthKeeping(linked) {
  const [linkedRole, storedRole] = await Promise.all([roleOf(linked), roleOf(token.get())]);
  return storedRole === null || linkedRole === "operator";
}

async function roleOf(bearer) {
  try {
    const session = await api("session", { bearer });
    return session.role;
  } catch (error) {
    if (error instanceof SignedOut) return null;
    throw error;
  }
}

export function SignIn({ wasRefused, enter }) {
  const field = useRef();
  useEffect(() => field.current.focus(), []);
  function onSubmit(event) {
    event.preventDefault();
    enter(field.current.value.trim());
  }
  return html`
    <form class="card sign-in" onSubmit=${onSubmit}>
      <h1>Sign in</h1>
      ${wasRefused && html`<p class="notice bad" role="alert">That token was refused.</p>`}
      <label for="token">Token</label>
      <input id="token" ref=${field} type="password" required autocomplete="current-password" />
      <button class="primary">Sign in</button>
      <p class="muted">The coordinator keeps it in its state folder: <code>token</code> to operate, <code>viewer-token</code> only to look.</p>
    </form>
  `;
}
