// What needs a human, what is being handled, and what has healed itself. Then the jobs and the nodes.

import { all, page, root } from "../api.js";
import { useLive, useTitle } from "../live.js";
import { AlertNotice, needsHuman } from "../parts/alerts.js";
import { Card, Empty } from "../parts/basics.js";
import { NodeNotice, Nodes, needsAttention } from "../parts/nodes.js";
import { IncidentTable, JobTable, incidentKey } from "../parts/tables.js";
import { html, useRef, useState } from "../vendor/htm-preact.js";
import { count, duration, linkTo, timeLost } from "../words.js";

const [DAY_MS, FEW, FEW_ENDED] = [24 * 3600 * 1000, 5, 10];
const byId = (each) => each.id;

export function OverviewPage() {
  // An alert that is acknowledged here keeps its place, so that nothing else slips under the pointer, and it can be undone.
  const acknowledged = useRef(new Map()).current;
  const { data: alerts } = useLive(async () => {
    const firing = await all("alerts", { state: "firing" }, byId);
    const gone = [...acknowledged.values()].filter(({ id }) => !firing.some((alert) => alert.id === id));
    const ofJobs = await Promise.all([...new Set(gone.map((alert) => alert.job))].map((job) => all("alerts", { job }, byId)));
    const kept = ofJobs.flat().filter(({ id }) => gone.some((alert) => alert.id === id));
    return [...firing, ...kept].sort((a, b) => b.fired_at.localeCompare(a.fired_at));
  });
  const { data: jobs } = useLive(() => Promise.all([all("jobs", { ended: false, incidents: false }, byId), page("jobs", { ended: true, incidents: false, limit: FEW_ENDED })]));
  const { data: nodes } = useLive(() => all("nodes", {}, (node) => node.name));
  const { data: incidents } = useLive(() => all("incidents", { since: new Date(Date.now() - DAY_MS).toISOString() }, incidentKey));

  const notice = (alert) => html`<${AlertNotice} key=${alert.id} alert=${alert} before=${() => acknowledged.set(alert.id, alert)} />`;
  const [open = [], ended] = jobs ?? [];
  const urgent = alerts?.filter((alert) => needsHuman(alert) && alert.kind !== "node_quarantined") ?? [];
  const badNodes = nodes?.filter(needsAttention) ?? [];
  const stranded = open.filter((job) => ["nodes", "gpus", "spare_node"].includes(job.waiting_for) && !urgent.some((alert) => alert.job === job.id && alert.kind === "waiting_for_spare"));
  const needs = urgent.filter((alert) => alert.state === "firing").length + badNodes.length + stranded.length;
  useTitle(`${needs ? `(${needs}) ` : ""}Stageward`);
  if (!(alerts && jobs && nodes && incidents)) return html`<h1 class="empty">Loading…</h1>`;

  const watched = alerts.filter((alert) => !needsHuman(alert));
  const healed = incidents.filter((incident) => incident.resumed_at);
  return html`
    <div class="row">
      <h1 class="grow toned ${needs ? "bad" : "good"}">${needs ? `${count(needs, "thing")} need${needs === 1 ? "s" : ""} you` : "Nothing needs you"}</h1>
      <p class="lead">${`In the last day, ${count(healed.length, "incident")} healed`}${healed.length > 0 && `, at a cost of ${duration(timeLost(healed))}`}.</p>
    </div>
    <${Notices} title="Needs you" notices=${[
      ...stranded.map((job) => html`<${WaitingJob} key=${job.id} job=${job} />`),
      ...urgent.filter((alert) => alert.kind === "waiting_for_spare").map(notice),
      ...badNodes.map((node) => html`<${NodeNotice} key=${node.name} node=${node} />`),
      ...urgent.filter((alert) => alert.kind !== "waiting_for_spare").map(notice),
    ]} />
    <${Notices} title="Being handled or watched" notices=${watched.map(notice)} />
    ${healed.length > 0 && html`
      <${Card} key="healed" title="Healed itself" aside=${html`<a href="${root}incidents">All incidents</a>`}>
        <${IncidentTable} incidents=${healed.slice(0, FEW)} />
      <//>
    `}
    <${Card} key="open" title="Open jobs">
      ${open.length ? html`<${JobTable} jobs=${open} />` : html`<${Empty}>None. Send one with <code>stageward submit job.yaml</code><//>`}
    <//>
    <${Nodes} key="nodes" nodes=${nodes} />
    ${ended.items.length > 0 && html`
      <${Card} key="ended" title="Ended jobs" aside=${html`<a href="${root}jobs">Search all jobs</a>`}><${JobTable} jobs=${ended.items} /><//>
    `}
  `;
}

function Notices({ title, notices }) {
  const [showsAll, setShowsAll] = useState(false);
  const shown = notices.slice(0, showsAll ? undefined : 2 * FEW);
  const more = shown.length < notices.length && html`<p><button onClick=${() => setShowsAll(true)}>${`Show ${notices.length - shown.length} more`}</button></p>`;
  return html`<div aria-live="polite">${notices.length > 0 && html`<${Card} title=${title}><div>${shown}</div>${more}<//>`}</div>`;
}

const WaitingJob = ({ job }) => html`
  <div class="notice bad">
    <a href=${linkTo(job.id)}><strong>${`✕ ${job.name} cannot run without more nodes`}</strong></a>
    <p>${job.reason}</p>
    <p class="muted">job <code>${job.id}</code></p>
  </div>
`;
