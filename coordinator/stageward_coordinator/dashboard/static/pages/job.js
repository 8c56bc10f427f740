// One job: what is wrong with it first, then how far it is, its results, its ranks and its logs.

import { api, page, root } from "../api.js";
import { useLive, useTitle } from "../live.js";
import { loadAlerts, noticeOf } from "../parts/alerts.js";
import { Action, Badge, Block, Card, NotFound } from "../parts/basics.js";
import { Logs } from "../parts/logs.js";
import { Notices } from "../parts/notices.js";
import { Charts, Figures, useSteps } from "../parts/progress.js";
import { Ranks } from "../parts/ranks.js";
import { Stacks } from "../parts/stack.js";
import { StacksOnDemand } from "../parts/stacks-on-demand.js";
import { IncidentTable } from "../parts/tables.js";
import { Timeline } from "../parts/timeline.js";
import { html } from "../vendor/htm-preact.js";
import { needsHuman, nextStep } from "../verdicts.js";
import { checkpointOf, clock, count, firstLine, hasEnded, stateOf } from "../words.js";

const MOST_MARKS = 100;
const FEW_INCIDENTS = 5;
const FEW_CHECKPOINTS = 10;

/** `fatal` is the incident that has failed the job, with its evidence. */
async function load(id) {
  const [job, alerts, { items: incidents }] = await Promise.all([
    api(`jobs/${id}?incidents=false`),
    loadAlerts({ job: id }),
    page("incidents", { job: id, limit: MOST_MARKS }),
  ]);
  const [latest] = incidents;
  const fatal = latest?.action === "fail" ? await api(`jobs/${id}/incidents/${latest.index}`) : null;
  return { job, alerts, incidents, fatal };
}

export function JobPage({ id }) {
  const { data, refusal } = useLive(() => load(id));
  const steps = useSteps(id);
  const { job, alerts, incidents, fatal } = data ?? {};
  useTitle(job && `${job.name}: ${stateOf(job)}`);
  if (!job) return refusal ? html`<${NotFound}>${refusal}<//>` : html`<h1 class="empty">Loading…</h1>`;
  return html`
    <${Heading} job=${job} alerts=${alerts} fatal=${fatal} />
    <${Figures} job=${job} steps=${steps} />
    ${incidents.length > 0 && html`
      <${Card} key="incidents" title="Incidents" aside=${html`<a href="${root}incidents?job=${id}">${`All ${job.incident_count}`}</a>`}>
        <${IncidentTable} incidents=${incidents.slice(0, FEW_INCIDENTS)} isOfOneJob />
      <//>
    `}
    <${Ranks} key="ranks" id=${id} />
    <${StacksOnDemand} key="stacks" job=${job} />
    <${Charts} key="charts" steps=${steps} incidents=${incidents} />
    ${job.output && html`<${Results} key="results" job=${job} />`}
    ${job.kind === "pipeline" && html`<${Timeline} key="timeline" job=${job} />`}
    <${Logs} key="logs" id=${id} />
  `;
}

function questionBeforeStop(job) {
  if (job.state === "queued") return "Take this job out of the queue?";
  if (job.kind === "script") return "Send this script SIGTERM?";
  return job.state === "running" && job.step > 0 ? "Save a checkpoint and stop this job?" : "Stop this job?";
}

function planInWords({ schedule, layers_per_stage, reason, misprediction }) {
  return `Plan: ${schedule}, ${count(layers_per_stage.length, "stage")}. ${reason} ${misprediction}`;
}

function Heading({ job, alerts, fatal }) {
  const stop = async () => confirm(questionBeforeStop(job)) && api(`jobs/${job.id}/stop`, { method: "POST" });
  const { plan, reason } = job;
  const shown = alerts.filter((alert) => alert.state === "firing" || (alert.acknowledged_at && needsHuman(alert)));
  const isTold = shown.some((alert) => alert.summary === firstLine(reason));
  return html`
    <section class="card">
      <div class="row">
        <h1>${job.name}</h1>
        <${Badge} state=${stateOf(job)} />
        <span class="muted grow"><code>${job.id}</code> · submitted ${clock(job.submitted_at)}${hasEnded(job) && ` · ended ${clock(job.ended_at)}`}</span>
        ${!hasEnded(job) && !job.stopping && html`<${Action} act=${stop}>Stop<//>`}
      </div>
      ${job.stopping && html`<p class="notice warn" role="status"><strong>Stopping.</strong> ${job.stopping}</p>`}
      ${reason && !isTold && html`<p>${firstLine(reason)}</p>`}
      <${Notices} notices=${shown.map((alert) => noticeOf(alert))} />
      <${RestOfReason} reason=${reason} fatal=${fatal} />
      ${job.state === "failed" && html`<p><strong>${nextStep(job)}</strong></p>`}
      ${job.shrunk_to && html`<p class="notice warn">${`! It has shrunk to ${job.shrunk_to}.`}${!hasEnded(job) && " It grows back when there is room."}</p>`}
      <div>${job.warnings.map((warning) => html`<p key=${warning} class="notice warn">${`! ${warning}`}</p>`)}</div>
      ${plan && html`<p class="muted">${planInWords(plan)}</p>`}
    </section>
  `;
}

/** A reason ends with the text of the fatal incident's stacks, which are shown folded in its place. */
function RestOfReason({ reason, fatal }) {
  const rest = reason.slice(firstLine(reason).length + 1);
  const words = rest.replace(fatal?.stack.trim() ?? "", "").trimEnd();
  return html`
    ${words && html`<${Block}>${words}<//>`}
    ${fatal && html`<${Stacks} groups=${fatal.stacks} text=${fatal.stack} isBrief />`}
  `;
}

const Results = ({ job }) => html`
  <${Card} title="Results">
    <p>${job.kind === "pipeline" && job.state === "succeeded" ? "The model is in " : "The output folder is "}<code>${job.output}</code></p>
    ${job.checkpoints?.length === 0 && html`<p class="muted">It has no checkpoint${!hasEnded(job) && " yet"}.</p>`}
    ${job.checkpoints?.toReversed().slice(0, FEW_CHECKPOINTS).map((step) => html`<p key=${step}>Checkpoint of step ${step}: <code>${checkpointOf(job, step)}</code></p>`)}
  <//>
`;
