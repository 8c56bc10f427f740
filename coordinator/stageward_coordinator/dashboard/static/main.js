// The frame around every page: signing in, the choice of the page, and whether what it shows is live.

import { SignedOut, Unreachable, root, token } from "./api.js";
import { Frame, useLive } from "./live.js";
import { HistoryPage } from "./pages/history.js";
import { IncidentPage } from "./pages/incident.js";
import { JobPage } from "./pages/job.js";
import { JobsPage } from "./pages/jobs.js";
import { OverviewPage } from "./pages/overview.js";
import { Badge, NotFound } from "./parts/basics.js";
import { steadyThePointer } from "./pointer.js";
import { SignIn, signInByLink } from "./session.js";
import { html, render, useMemo, useState } from "./vendor/htm-preact.js";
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
  const isStale = Boolean(outage);
  const frame = useMemo(() => ({ session, isStale, report }), [session, isStale]);
  const tab = (to, label) => html`<a href=${root + to} aria-current=${path === to ? "page" : undefined}>${label}</a>`;
  function enter(value) {
    token.set(value);
    setSession(null);
    setSignIn(null);
  }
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

function signOut() {
  token.forget();
  location.reload();
}

function Greeting({ then }) {
  useLive(async () => then(await signInByLink()));
  return html`<h1 class="empty">Loading…</h1>`;
}

const Outage = ({ since, error }) => html`
  <p id="banner" role="alert">
    Unreachable since ${clock(since)}. ${error.message} What you see is stale. Training goes on without the coordinator, and this page keeps trying.
  </p>
`;

const { dataset } = document.documentElement;

function switchTheme() {
  const isDark = dataset.theme ? dataset.theme === "dark" : matchMedia("(prefers-color-scheme: dark)").matches;
  dataset.theme = isDark ? "light" : "dark";
  localStorage.setItem("theme", dataset.theme);
}

dataset.theme = localStorage.getItem("theme") ?? "";
addEventListener("hashchange", () => location.hash.startsWith("#token=") && location.reload());
steadyThePointer();
render(html`<${App} />`, document.getElementById("app"));
