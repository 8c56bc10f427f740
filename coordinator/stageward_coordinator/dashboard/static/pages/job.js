// One job: what is wrong with it first, then how far it is, its results, its ranks and its logs.

import { api, page, root } from "../api.js";
import { useLive, useTitle } from "../live.js";
import { AlertNotice, needsHuman } from "../parts/alerts.js";
import { Action, Badge, Block, Card, Facts, NotFound } from "../parts/basics.js";
import { Chart } from "../parts/charts.js";
import { Logs } from "../parts/logs.js";
import { Ranks } from "../parts/ranks.js";
import { Stack, splitOffStack } from "../parts/stack.js";
import { IncidentTable } from "../parts/tables.js";
import { Timeline } from "../parts/timeline.js";
import { html } from "../vendor/htm-preact.js";
import { between, checkpointOf, clock, duration, firstLine, hasEnded, nextStep, number, progress, stateOf } from "../words.js";

const [MOST_STEPS, MOST_MARKS, FEW] = [4000, 100, 5];

export function JobPage({ id }) {
  const { data, refusal } = useLive(() => Promise.all([api(`jobs/${id}?incidents=false`), api(`alerts?job=${id}`), page("incidents", { job: id, limit: MOST_MARKS })]));
  const { data: steps = [] } = useLive(async (known = []) => {
    const kept = known.length > MOST_STEPS ? [] : known; // The coordinator's own list is thinned out.
    const more = await api(`jobs/${id}/metrics?after=${kept.at(-1)?.step ?? 0}`);
    return more.length ? [...kept, ...more] : kept;
  });
  const [job, alerts, { items: incidents } = {}] = data ?? [];
  useTitle(job && `${job.name}: ${stateOf(job)}`);
  if (!job) return refusal ? html`<${NotFound}>${refusal}<//>` : html`<h1 class="empty">Loading…</h1>`;
  return html`
    <${Heading} job=${job} alerts=${alerts} />
    <section class="card"><${Figures} job=${job} steps=${steps} /></section>
    ${incidents.length > 0 && html`
      <${Card} key="incidents" title="Incidents" aside=${html`<a href="${root}incidents?job=${id}">${`All ${job.incident_count}`}</a>`}>
        <${IncidentTable} incidents=${incidents.slice(0, FEW)} isOfOneJob />
      <//>
    `}
    <${Ranks} key="ranks" id=${id} />
    <${Charts} key="charts" steps=${steps} marks=${incidents.map((incident) => incident.step)} />
    ${job.output && html`<${Results} key="results" job=${job} />`}
    ${job.kind === "pipeline" && html`<${Timeline} key="timeline" id=${id} ranks=${job.ranks} />`}
    <${Logs} key="logs" id=${id} />
  `;
}

function Heading({ job, alerts }) {
  const question = job.kind === "script" ? "Send this script SIGTERM?" : "Save a checkpoint and stop this job?";
  const stop = async () => confirm(question) && api(`jobs/${job.id}/stop`, { method: "POST" });
  const { plan, reason } = job;
  const shown = alerts.filter((alert) => alert.state === "firing" || (alert.acknowledged_at && needsHuman(alert)));
  const [details, stack] = splitOffStack(reason.slice(firstLine(reason).length + 1));
  const isTold = shown.some((alert) => alert.summary === firstLine(reason));
  return html`
    <section class="card">
      <div class="row">
        <h1>${job.name}</h1>
        <${Badge} state=${stateOf(job)} />
        <span class="muted grow"><code>${job.id}</code> · submitted ${clock(job.submitted_at)}</span>
        ${!hasEnded(job) && !job.stopping && html`<${Action} act=${stop}>Stop<//>`}
      </div>
      ${job.stopping && html`<p class="notice warn" role="status"><strong>Stopping.</strong> ${job.stopping}</p>`}
      ${reason && !isTold && html`<p>${firstLine(reason)}</p>`}
      <div>${shown.slice(0, 2 * FEW).map((alert) => html`<${AlertNotice} key=${alert.id} alert=${alert} />`)}</div>
      ${details && html`<${Block}>${details}<//>`}
      ${stack && html`<${Stack} text=${stack} isBrief />`}
      ${job.state === "failed" && html`<p><strong>${nextStep(job)}</strong></p>`}
      ${job.shrunk_to && html`<p class="notice warn">${`! It has shrunk to ${job.shrunk_to}.`}${!hasEnded(job) && " It grows back when there is room."}</p>`}
      <div>${job.warnings.map((warning) => html`<p key=${warning} class="notice warn">${`! ${warning}`}</p>`)}</div>
      ${plan && html`<p class="muted">${`Plan: ${plan.schedule}, ${plan.layers_per_stage.length} stages. ${plan.reason} ${plan.misprediction}`}</p>`}
    </section>
  `;
}

const percent = (share) => `${Math.floor(100 * Math.min(1, share))}%`;

/** Finished steps at their usual pace, over the time since the job started. */
function trainingShare(job, steps) {
  const usual = steps.map((line) => line.seconds).sort((a, b) => a - b)[Math.floor((steps.length - 1) / 2)];
  return ((steps.at(-1).step - steps[0].step + 1) * usual) / Math.abs(between(job.started_at, job.ended_at ?? new Date()));
}

const Figures = ({ job, steps }) => html`<${Facts} of=${{
  Step: progress(job),
  Tokenised: job.tokenised === null ? null : percent(job.tokenised),
  Downloaded: job.downloaded === null ? null : percent(job.downloaded),
  Loss: number(job.loss),
  "Evaluation loss": number(job.eval_loss),
  "Learning rate": job.learning_rate?.toPrecision(3),
  "Tokens a second": number(job.tokens_per_s),
  "Step time": duration(job.step_s),
  "Time left": job.steps && job.step_s && job.state === "running" ? duration((job.steps - job.step) * job.step_s) : null,
  "Time spent training": steps.length ? percent(trainingShare(job, steps)) : null,
  Ranks: job.ranks.toLocaleString("en"),
}} />`;

const CHARTS = {
  Loss: { loss: "Training", eval_loss: "Evaluation" },
  "Learning rate": { learning_rate: "Rate" },
  Throughput: { tokens_per_s: "Tokens a second" },
  "Step time": { seconds: "Seconds" },
};

/** A chart appears once there is something to put in it. Of a script, only the steps' times are known. */
function Charts({ steps, marks }) {
  const known = (series) => Object.entries(series).filter(([key]) => steps.some((line) => typeof line[key] === "number"));
  const charts = Object.entries(CHARTS).map(([title, series]) => [title, known(series)]).filter(([, series]) => series.length);
  return html`
    <div class="columns charts">
      ${charts.map(([title, series]) => html`<${Chart} key=${title} title=${title} series=${Object.fromEntries(series)} steps=${steps} marks=${marks} />`)}
    </div>
  `;
}

const Results = ({ job }) => html`
  <${Card} title="Results">
    <p>${job.kind === "pipeline" && job.state === "succeeded" ? "The model is in " : "The output folder is "}<code>${job.output}</code></p>
    ${job.checkpoints?.length === 0 && html`<p class="muted">It has no checkpoint${!hasEnded(job) && " yet"}.</p>`}
    ${job.checkpoints?.toReversed().slice(0, 2 * FEW).map((step) => html`<p key=${step}>Checkpoint of step ${step}: <code>${checkpointOf(job, step)}</code></p>`)}
  <//>
`;
