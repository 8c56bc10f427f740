// One incident: what happened and whether anyone has to act, the line at fault, and the rest of the evidence.

import { api } from "../api.js";
import { useLive, useTitle } from "../live.js";
import { Acknowledge } from "../parts/alerts.js";
import { Action, Badge, Block, Card, Empty, Facts, JobLink, NotFound, download } from "../parts/basics.js";
import { plain } from "../parts/logs.js";
import { Stack } from "../parts/stack.js";
import { nodesOf } from "../parts/tables.js";
import { Waits } from "../parts/waits.js";
import { html } from "../vendor/htm-preact.js";
import { between, clock, duration, firstLine, linkTo, outlook, sentence, stateOf } from "../words.js";

const MOST_CHANGES = 16;

export function IncidentPage({ id, index }) {
  const routes = [`jobs/${id}?incidents=false`, `jobs/${id}/incidents/${index}`, `alerts?job=${id}`];
  const { data: [job, incident, alerts] = [], refusal } = useLive(() => Promise.all(routes.map((route) => api(route))));
  useTitle(job && `${sentence(incident.kind)} in ${job.name}`);
  if (!job) return refusal ? html`<${NotFound}>${refusal}<//>` : html`<h1 class="empty">Loading…</h1>`;
  const { stack, places, log_tail, rank, waits } = incident;
  return html`
    <${Heading} job=${job} incident=${incident} index=${Number(index)} alerts=${alerts} />
    ${stack && html`<${Card} title=${places.length || rank === null ? "The ranks' stacks" : "The culprit's stack"}><${Stack} text=${stack} /><//>`}
    <div class="columns">
      ${(waits.length > 0 || rank !== null) && html`<${Card} title="Who waits for whom"><${Waits} incident=${incident} /><//>`}
      <${Details} incident=${incident} />
    </div>
    <${Card} title=${rank === null ? "The ranks' last log lines" : "The culprit's last log lines"}>
      ${log_tail.length ? html`<${Block}>${log_tail.map(plain).join("\n")}<//>` : html`<${Empty}>None were kept with this incident. <a href=${linkTo(id)}>The job's page</a> has its logs.<//>`}
    <//>
  `;
}

function Heading({ job, incident, index, alerts }) {
  const [tone, verdict, advice] = outlook(incident, index, job, alerts);
  const alert = alerts.find((each) => each.incident === index);
  const [lead, chain] = [firstLine(incident.finding), incident.finding.split("\n").slice(1).join("\n")];
  const save = async () => download(`stageward-${job.id}-incident-${index}.json`, JSON.stringify(await api(`jobs/${job.id}/incidents/${index}/report`), null, 1));
  return html`
    <section class="card">
      <p class="row"><${JobLink} ...${job} /><${Badge} state=${stateOf(job)} /><span class="muted">${clock(incident.detected_at)}</span></p>
      <div class="row">
        <h1 class="grow">${sentence(incident.kind)}${incident.rank !== null && ` on rank ${incident.rank}`}</h1>
        ${alert && html`<${Acknowledge} alert=${alert} />`}
        <${Action} key="report" act=${save} forAnyone>Download report<//>
      </div>
      <p class="lead">${lead}</p>
      ${chain && html`<${Block}>${chain}<//>`}
      <div class="notice ${tone}" role="status">
        <strong>${verdict}</strong>
        <p>${`${incident.outcome} ${advice}`}</p>
        ${index < job.incident_count - 1 && html`<a href=${linkTo(job.id, job.incident_count - 1)}>The job's latest incident</a>`}
      </div>
    </section>
  `;
}

function Details({ incident }) {
  const { rank, ops, stream, stage, microbatch, step, resumed_at, stream_changes } = incident;
  const place = { Node: nodesOf(incident).join(", ") || null, Rank: rank, Op: ops.join(", ") || incident.phase || null, Stream: stream, Step: step || null, Stage: stage, "Micro-batch": microbatch };
  const cost = {
    "Time to detect": duration(incident.stalled_s),
    "Time to resume": resumed_at && duration(between(incident.detected_at, resumed_at)),
    "Steps lost": resumed_at && incident.steps_lost,
    "Time lost in all": duration(incident.lost_s),
  };
  const change = ({ rank, transfers, before, after }) => html`<p>${`Pipeline rank ${rank}'s ${transfers}: `}<code>${before.join(", ")}</code> → <code>${after.join(", ")}</code></p>`;
  return html`
    <div class="columns">
      <${Card} title="Where"><${Facts} of=${place} /><//>
      <${Card} title="What it cost"><${Facts} of=${cost} /><//>
      ${stream_changes.length > 0 && html`<${Card} title="What the reroute changed">${stream_changes.slice(0, MOST_CHANGES).map(change)}<//>`}
    </div>
  `;
}
