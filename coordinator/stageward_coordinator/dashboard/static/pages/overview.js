// What needs a human, what is being handled, and what has healed itself. Then the jobs and the nodes.

import { all, now, page, root } from "../api.js";
import { Frame, useLive, useTitle } from "../live.js";
import { loadAlerts, noticeOf } from "../parts/alerts.js";
import { Card, Empty } from "../parts/basics.js";
import { NodeNotice, Nodes, needsAttention } from "../parts/nodes.js";
import { Notices } from "../parts/notices.js";
import { IncidentTable, JobTable, incidentKey } from "../parts/tables.js";
import { html, useContext, useRef } from "../vendor/htm-preact.js";
import { needsHuman } from "../verdicts.js";
import { count, linkTo, timeLost } from "../words.js";

const DAY_MS = 24 * 3600 * 1000;
const FEW_HEALED = 5;
const FEW_ENDED = 10;
const PRIORITY = { lackOfNodes: 2, badNode: 1, other: 0 };

/** Returns the firing alerts, and those that are `kept`: one that is acknowledged here keeps its place, so that this can be undone. */
async function alertsToShow(kept) {
  const firing = await loadAlerts({ state: "firing" });
  const gone = [...kept.values()].filter(({ id }) => !firing.some((alert) => alert.id === id));
  const jobs = [...new Set(gone.map((alert) => alert.job))];
  const ofJobs = await Promise.all(jobs.map((job) => loadAlerts({ job })));
  const resolved = ofJobs.flat().filter(({ id }) => gone.some((alert) => alert.id === id));
  return [...firing, ...resolved].sort((a, b) => b.fired_at.localeCompare(a.fired_at));
}

export function OverviewPage() {
  const kept = useRef(new Map()).current;
  const { data: alerts } = useLive(() => alertsToShow(kept));
  const { data: [open, ended] = [] } = useLive(() => Promise.all([
    all("jobs", { ended: false, incidents: false }, (job) => job.id),
    page("jobs", { ended: true, incidents: false, limit: FEW_ENDED }),
  ]));
  const { data: nodes } = useLive(() => all("nodes", {}, (node) => node.name));
  const { data: incidents } = useLive(() => all("incidents", { since: new Date(now() - DAY_MS).toISOString() }, incidentKey));

  const urgent = alerts?.filter((alert) => needsHuman(alert) && alert.kind !== "node_quarantined") ?? [];
  const badNodes = nodes?.filter(needsAttention) ?? [];
  const hasAlertForSpare = (job) => urgent.some((alert) => alert.job === job.id && alert.kind === "waiting_for_spare");
  const stranded = open?.filter((job) => ["nodes", "gpus", "spare_node"].includes(job.waiting_for) && !hasAlertForSpare(job)) ?? [];
  const needs = urgent.filter((alert) => alert.state === "firing").length + badNodes.length + stranded.length;
  useTitle(`${needs ? `(${needs}) ` : ""}Stageward`);
  if (!(alerts && open && nodes && incidents)) return html`<h1 class="empty">Loading…</h1>`;

  const notice = (alert) => ({
    ...noticeOf(alert, () => kept.set(alert.id, alert)),
    priority: alert.kind === "waiting_for_spare" ? PRIORITY.lackOfNodes : PRIORITY.other,
  });
  const watched = alerts.filter((alert) => !needsHuman(alert));
  const healed = incidents.filter((incident) => incident.healed_at);
  const cost = timeLost(healed);
  return html`
    <div class="row">
      <h1 class="grow toned ${needs ? "bad" : "good"}">${needs ? `${count(needs, "thing")} need${needs === 1 ? "s" : ""} you` : "Nothing needs you"}</h1>
      <p class="lead">${`In the last day, ${count(healed.length, "incident")} healed`}${cost && `, at a cost of ${cost}`}.</p>
    </div>
    <${NoticeCard} title="Needs you" notices=${[
      ...stranded.map((job) => ({ key: `job ${job.id}`, priority: PRIORITY.lackOfNodes, view: html`<${WaitingJob} job=${job} />` })),
      ...badNodes.map((node) => ({ key: `node ${node.name}`, priority: PRIORITY.badNode, view: html`<${NodeNotice} node=${node} />` })),
      ...urgent.map(notice),
    ]} />
    <${NoticeCard} title="Being handled or watched" notices=${watched.map(notice)} />
    ${healed.length > 0 && html`
      <${Card} key="healed" title="Healed itself" aside=${html`<a href="${root}incidents">All incidents</a>`}>
        <${IncidentTable} incidents=${healed.slice(0, FEW_HEALED)} />
      <//>
    `}
    <${Card} key="open" title="Open jobs">${open.length ? html`<${JobTable} jobs=${open} />` : html`<${HowToSubmit} />`}<//>
    <${Nodes} key="nodes" nodes=${nodes} />
    ${ended.items.length > 0 && html`
      <${Card} key="ended" title="Ended jobs" aside=${html`<a href="${root}jobs">Search all jobs</a>`}><${JobTable} jobs=${ended.items} /><//>
    `}
  `;
}

const NoticeCard = ({ title, notices }) => html`
  <div aria-live="polite">${notices.length > 0 && html`<${Card} title=${title}><${Notices} notices=${notices} /><//>`}</div>
`;

function HowToSubmit() {
  const { tls } = useContext(Frame).session;
  const address = `${location.origin}${root.slice(0, -1)}`;
  const command = `STAGEWARD_ADDRESS=${address}${tls ? " STAGEWARD_TLS_CA=ca.pem" : ""} stageward submit job.yaml`;
  return html`
    <${Empty}>None. Send one with <code class="hint">${command}</code>. On another machine, set <code>STAGEWARD_TOKEN</code> too.<//>
  `;
}

const WaitingJob = ({ job }) => html`
  <div class="notice bad">
    <a href=${linkTo(job.id)}><strong>${`✕ ${job.name} cannot run without more nodes`}</strong></a>
    <p>${job.reason}</p>
    <p class="muted">job <code>${job.id}</code></p>
  </div>
`;
