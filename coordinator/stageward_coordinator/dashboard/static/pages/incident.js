// One incident: what happened and whether anyone has to act, the line at fault, and the rest of the evidence.

import { api } from "../api.js";
import { useLive, useTitle } from "../live.js";
import { Acknowledge, loadAlerts } from "../parts/alerts.js";
import { Action, Badge, Block, Card, Empty, Facts, JobLink, NotFound, Tail, download } from "../parts/basics.js";
import { Stacks } from "../parts/stack.js";
import { nodesOf } from "../parts/tables.js";
import { plain } from "../parts/terminal.js";
import { Waits } from "../parts/waits.js";
import { html, useState } from "../vendor/htm-preact.js";
import { outlook } from "../verdicts.js";
import { CAUSES, between, clock, linkTo, measured, sentence, stateOf, timeLost } from "../words.js";

const MOST_CHANGES = 16;
const MOST_LISTED = 8;

export function IncidentPage({ id, index }) {
  const { data: [job, incident, alerts] = [], refusal } = useLive(() => Promise.all([
    api(`jobs/${id}?incidents=false`),
    api(`jobs/${id}/incidents/${index}`),
    loadAlerts({ job: id }),
  ]));
  useTitle(job && `${sentence(incident.kind)} in ${job.name}`);
  if (!job) return refusal ? html`<${NotFound}>${refusal}<//>` : html`<h1 class="empty">Loading…</h1>`;
  const { log_tail, rank, waits, streams } = incident;
  return html`
    <${Heading} job=${job} incident=${incident} index=${Number(index)} alerts=${alerts} />
    <${Cause} ...${incident} />
    <${StacksThen} ...${incident} />
    <div class="columns">
      ${(waits.length > 0 || streams.length > 0) && html`<${Card} title="Who waits for whom"><${Waits} incident=${incident} /><//>`}
      <div class="columns">
        <${Card} title="Where"><${Facts} of=${placeOf(incident, job)} /><//>
        <${Cost} incident=${incident} />
        <${StreamChanges} changes=${incident.stream_changes} />
      </div>
    </div>
    <${Card} title=${rank === null ? "The ranks' last log lines" : "The culprit's last log lines"}>
      ${log_tail.length > 0 && html`<${Tail}>${log_tail.map(plain).join("\n")}<//>`}
      ${log_tail.length === 0 && html`<${Empty}>None were kept with this incident. See <a href=${linkTo(id)}>the job's page</a>.<//>`}
    <//>
  `;
}

function Heading({ job, incident, index, alerts }) {
  const [tone, verdict, advice] = outlook(incident, index, job, alerts);
  const alert = alerts.find((each) => each.incident === index);
  const [lead, ...chain] = incident.finding.split("\n");
  async function save() {
    const report = await api(`jobs/${job.id}/incidents/${index}/report`);
    download(`stageward-${job.id}-incident-${index}.json`, JSON.stringify(report, null, 1));
  }
  return html`
    <section class="card">
      <p class="row"><${JobLink} ...${job} /><${Badge} state=${stateOf(job)} /><span class="muted">${clock(incident.detected_at)}</span></p>
      <div class="row">
        <h1 class="grow">${sentence(incident.kind)}${incident.rank !== null && ` on rank ${incident.rank}`}</h1>
        ${alert && html`<${Acknowledge} alert=${alert} />`}
        <${Action} key="report" act=${save} forAnyone>Download report<//>
      </div>
      <p class="lead">${lead}</p>
      ${chain.length > 0 && html`<${Block}>${chain.join("\n")}<//>`}
      <div class="notice ${tone}" role="status">
        <strong>${verdict}</strong>
        <p>${`${incident.outcome} ${advice}`}</p>
        ${index < job.incident_count - 1 && html`<a href=${linkTo(job.id, job.incident_count - 1)}>The job's latest incident</a>`}
      </div>
    </section>
  `;
}

function Cause({ cause, evidence }) {
  if (!cause && !evidence.length) return null;
  return html`
    <${Card} title=${cause ? "Cause" : "Evidence"}>
      ${cause && html`<p class="lead">${sentence(CAUSES[cause])} <code class="muted">${cause}</code></p>`}
      ${evidence.length > 0 && html`<ul>${evidence.map((seen) => html`<li>${seen}</li>`)}</ul>`}
    <//>
  `;
}

/** Only the text has the exceptions that have led to the last one. */
function StacksThen({ stacks, stack, places, rank }) {
  if (!stacks.length && !stack) return null;
  const isOfSeveral = places.length > 0 || rank === null || stacks.length > 1;
  return html`
    <${Card} title=${isOfSeveral ? "The ranks' stacks" : "The culprit's stack"}>
      <${Stacks} groups=${stacks} text=${stack} />
      ${stacks.length > 0 && stack && html`<${AsText} text=${stack} />`}
    <//>
  `;
}

function AsText({ text }) {
  const [isOpen, setIsOpen] = useState(false);
  return html`
    <details onToggle=${({ target }) => setIsOpen(target.open)}><summary>All of it as text</summary>${isOpen && html`<${Block}>${text}<//>`}</details>
  `;
}

function listed(items) {
  const first = items.slice(0, MOST_LISTED).join(", ") || null;
  return items.length > MOST_LISTED ? `${first} and ${items.length - MOST_LISTED} more` : first;
}

function placeOf(incident, job) {
  const layerName = job.plan?.layer_names[incident.layer];
  return {
    Node: listed(nodesOf(incident)),
    Rank: listed(incident.ranks) ?? incident.rank,
    Op: listed(incident.ops),
    Phase: (!incident.ops.length && incident.phase) || null,
    Stream: incident.stream,
    Step: incident.step || null,
    "Noticed in step": incident.noticed_step,
    Stage: incident.stage,
    "Micro-batch": incident.microbatch,
    Layer: layerName ? `${incident.layer} (${layerName})` : incident.layer,
    Module: incident.module || null,
    Parameters: listed(incident.parameters),
    "Rows of the data": incident.rows.join(", ") || null,
  };
}

/** What the ranks have dealt with by themselves has no times. */
function Cost({ incident }) {
  const { stalled_s, detected_at, resumed_at, steps_lost } = incident;
  if (!stalled_s && !resumed_at) return null;
  const resumingS = resumed_at ? between(detected_at, resumed_at) : 0;
  const cost = {
    "Time to detect": measured(stalled_s),
    "Time to resume": measured(resumingS),
    "Steps lost": resumed_at && (steps_lost ?? "Not known"),
    "Time lost in all": timeLost([incident]),
  };
  return html`<${Card} title="What it cost"><${Facts} of=${cost} /><//>`;
}

function StreamChanges({ changes }) {
  if (!changes.length) return null;
  const change = ({ rank, transfers, before, after }) => html`
    <p>${`Pipeline rank ${rank}'s ${transfers}: `}<code>${before.join(", ")}</code> → <code>${after.join(", ")}</code></p>
  `;
  return html`
    <${Card} title="What the reroute changed">
      ${changes.slice(0, MOST_CHANGES).map(change)}
      ${changes.length > MOST_CHANGES && html`<p class="muted">The report has the others.</p>`}
    <//>
  `;
}
