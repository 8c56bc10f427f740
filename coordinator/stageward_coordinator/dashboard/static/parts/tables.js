// The tables of jobs and of incidents, which several pages show.

import { html } from "../vendor/htm-preact.js";
import { standing } from "../verdicts.js";
import { CAUSES, clock, firstLine, hasEnded, linkTo, number, progress, sentence, stateOf, timeLost, whole } from "../words.js";
import { Badge, JobLink, Table } from "./basics.js";

const JOB_COLUMNS = {
  Job: (job) => html`
    <${JobLink} ...${job} />
    <p class="muted">${job.stopping || firstLine(job.reason)}</p>
  `,
  State: (job) => html`<${Badge} state=${stateOf(job)} />`,
  Progress: (job) => html`${job.steps > 0 && html`<progress value=${job.step} max=${job.steps} aria-label="Steps" />`}${progress(job)}`,
  Loss: (job) => number(job.loss),
  Ranks: (job) => `${whole(job.ranks)}${job.shrunk_to ? ", shrunk" : ""}`,
  Incidents: (job) => (job.incident_count ? html`<a href=${linkTo(job.id, job.incident_count - 1)}>${job.incident_count}</a>` : "none"),
  Submitted: (job) => clock(job.submitted_at),
};

export function JobTable({ jobs }) {
  const columns = { ...JOB_COLUMNS };
  if (jobs.some(hasEnded)) columns.Ended = (job) => job.ended_at && clock(job.ended_at);
  return html`<${Table} items=${jobs} keyOf=${(job) => job.id} columns=${columns} />`;
}

export const incidentKey = ({ job, index }) => `${job}-${index}`;
export const nodesOf = (incident) => (incident.node ? [incident.node] : [...new Set(Object.values(incident.node_of_rank))]);

/** `incidents` are newest first. Within one job's page, the job needs no column. */
export function IncidentTable({ incidents, isOfOneJob }) {
  const columns = {
    Incident: (incident) => html`
      <a href=${linkTo(incident.job, incident.index)}>${sentence(incident.kind)}${incident.rank !== null && ` on rank ${incident.rank}`}</a>
      <p class="muted">${firstLine(incident.finding)}</p>
      ${incident.cause && html`<p>Cause: ${CAUSES[incident.cause]}</p>`}
    `,
    ...(!isOfOneJob && { Job: (incident) => html`<${JobLink} id=${incident.job} name=${incident.job_name} />` }),
    Node: (incident) => nodesOf(incident).join(", "),
    Outcome: (incident) => {
      const [tone, verdict] = standing(incident, incident.job_state, incidents.find(({ job }) => job === incident.job) === incident);
      return html`<strong class="toned ${tone}">${verdict}</strong><p class="muted">${firstLine(incident.outcome)}</p>`;
    },
    "Time lost": (incident) => timeLost([incident]),
    Detected: (incident) => clock(incident.detected_at),
  };
  return html`<div class="incidents"><${Table} items=${incidents} keyOf=${incidentKey} columns=${columns} /></div>`;
}
