// The frame around every page: signing in, the choice of the page, and whether what it shows is live.

import { SignedOut, Unreachable, api, root, token } from "./api.js";
import { Frame, useLive } from "./live.js";
import { HistoryPage } from "./pages/history.js";
import { IncidentPage } from "./pages/incident.js";
import { JobPage } from "./pages/job.js";
import { JobsPage } from "./pages/jobs.js";
import { OverviewPage } from "./pages/overview.js";
import { Badge, NotFound } from "./parts/basics.js";
import { html, render, useEffect, useMemo, useRef, useState } from "./vendor/htm-preact.js";
import { clock } from "./words.js";

const PAGES = [
  [/^$/, OverviewPage],
  [/^jobs$/, JobsPage],
  [/^incidents$/, HistoryPage],
  [/^jobs\/(?<id>\w+)$/, JobPage],
  [/^jobs\/(?<id>\w+)\/incidents\/(?<index>\d+)$/, IncidentPage],
];
const path = location.pathname.slice(root.length);

function Page() {
  const [pattern, Chosen] = PAGES.find(([pattern]) => pattern.test(path)) ?? [];
  return Chosen ? html`<${Chosen} ...${pattern.exec(path).groups} />` : html`<${NotFound}>There is no page at this address.<//>`;
}

function App() {
  const [session, setSession] = useState(null);
  const [signIn, setSignIn] = useState(null);
  const [outage, setOutage] = useState(null);
  const report = useMemo(() => {
    const failures = new Map();
    let heardAt = null;
    return (source, error) => {
      if (error instanceof SignedOut) {
        const wasRefused = Boolean(token.get());
        token.forget();
        failures.clear();
        setSignIn((asked) => asked ?? { wasRefused });
      } else if (error) failures.set(source, error);
      else failures.delete(source);
      if (!failures.size && source.isWanted) heardAt = new Date();
      setOutage((known) => (failures.size ? { since: known?.since ?? heardAt ?? new Date(), error: [...failures.values()][0] } : null));
      if (error && !(error instanceof SignedOut || error instanceof Unreachable)) reportError(error);
    };
  }, []);
  const frame = useMemo(() => ({ session, report }), [session]);
  const signOut = () => (token.forget(), location.reload());
  const tab = (to, label) => html`<a href=${root + to} aria-current=${path === to ? "page" : undefined}>${label}</a>`;
  const enter = (value) => (token.set(value), setSession(null), setSignIn(null));
  return html`
    <${Frame.Provider} value=${frame}>
      <header>
        <a class="brand" href=${root}><img src="${root}static/icon.svg" alt="" />Stageward</a>
        <nav>${tab("", "Overview")}${tab("jobs", "Jobs")}${tab("incidents", "Incidents")}</nav>
        ${!signIn && session?.role === "viewer" && html`<${Badge} state="read_only" />`}
        ${!signIn && session && html`<${Badge} state=${outage ? "stale" : "live"} />`}
        <button class="quiet" onClick=${switchTheme}>Theme</button>
        ${!signIn && html`<button class="quiet" onClick=${signOut}>Sign out</button>`}
      </header>
      ${outage && html`<${Outage} ...${outage} />`}
      <main class=${outage ? "stale" : ""}>
        ${signIn ? html`<${SignIn} ...${signIn} enter=${enter} />` : session ? html`<${Page} />` : html`<${Greeting} then=${setSession} />`}
      </main>
    <//>
  `;
}

function Greeting({ then }) {
  useLive(async () => then(await signInByLink()));
  return html`<h1 class="empty">Loading…</h1>`;
}

/** Returns the session. A link's token replaces the stored one only if it is good. A fragment never reaches a server's logs. */
async function signInByLink() {
  const linked = new URLSearchParams(location.hash.slice(1)).get("token");
  if (linked) {
    try {
      await api("session", { bearer: linked });
      token.set(linked);
    } catch (error) {
      if (!(error instanceof SignedOut)) throw error;
      if (!token.get()) token.set(linked); // So that the form says that it was refused.
    }
    history.replaceState(null, "", location.pathname + location.search);
  }
  return api("session");
}

const Outage = ({ since, error }) => html`
  <p id="banner" role="alert">
    Unreachable since ${clock(since)}. ${error.message} What you see is stale. Training goes on without the coordinator, and this page keeps trying.
  </p>
`;

function SignIn({ wasRefused, enter }) {
  const field = useRef();
  useEffect(() => field.current.focus(), []);
  const onSubmit = (event) => (event.preventDefault(), enter(field.current.value.trim()));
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

const { dataset } = document.documentElement;

function switchTheme() {
  const isDark = dataset.theme ? dataset.theme === "dark" : matchMedia("(prefers-color-scheme: dark)").matches;
  localStorage.setItem("theme", (dataset.theme = isDark ? "light" : "dark"));
}

dataset.theme = localStorage.getItem("theme") ?? "";
addEventListener("hashchange", () => location.hash.startsWith("#token=") && location.reload());
render(html`<${App} />`, document.getElementById("app"));
