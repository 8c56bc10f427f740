import { acknowledge } from "../alerts.js";
import { Refused, api } from "../api.js";
import { action, block, empty, facts, h, part } from "../dom.js";
import { waitsPicture } from "../waits.js";
import { badge, between, clock, duration, firstLine, outlook, sentence } from "../words.js";

export function incidentPage(id, index) {
  const heading = part("card", (...data) => drawHeading(index, ...data));
  const details = part("columns", drawDetails);
  const evidence = part("card", drawEvidence);
  return {
    parts: [heading, details, evidence],
    async refresh() {
      const [job, alerts] = await Promise.all([api(`jobs/${id}`), api(`alerts?job=${id}`)]);
      const incident = job.incidents[index];
      if (!incident) throw new Refused(`This job has no incident ${index}.`);
      document.title = `${sentence(incident.kind)} in ${job.name}`;
      const { name, state, reason, waiting_for, ended_at } = job;
      heading.show({ id, name, state, reason, waiting_for, ended_at }, incident, alerts.find((alert) => alert.incident === index));
      details.show(incident);
      evidence.show(incident);
    },
  };
}

function drawHeading(index, job, incident, alert) {
  const [tone, verdict, advice] = outlook(incident, job);
  const where = incident.rank === null ? "" : ` on rank ${incident.rank}`;
  const buttons = [alert && acknowledge(alert), action("Download report", () => download(job.id, index))];
  return [
    h("p", { class: "row" }, h("a", { href: `/jobs/${job.id}` }, job.name), badge(job.state), h("span", { class: "muted" }, clock(incident.detected_at))),
    h("div", { class: "row" }, h("h1", { class: "grow" }, `${sentence(incident.kind)}${where}`), buttons),
    h("p", { class: "lead" }, firstLine(incident.finding)),
    incident.places.length > 0 && block(incident.finding.split("\n").slice(1).join("\n")),
    h("div", { class: `notice ${tone}`, role: "status" }, h("strong", {}, verdict), h("p", {}, `${incident.outcome} ${advice}`)),
  ];
}

function drawDetails(incident) {
  const { rank, node, ops, stream, stage, microbatch, step, resumed_at } = incident;
  const changes = incident.stream_changes.map(({ rank, transfers, before, after }) =>
    h("p", {}, `Pipeline rank ${rank}'s ${transfers}: `, h("code", {}, before.join(", ")), " → ", h("code", {}, after.join(", "))),
  );
  const times = {
    "Time to detect": duration(incident.stalled_s),
    "Time to resume": resumed_at ? duration(between(incident.detected_at, resumed_at)) : "–",
    "Steps lost": resumed_at ? incident.steps_lost : "–",
  };
  const place = { Node: node, Rank: rank, Op: ops.join(", ") || incident.phase || null, Stream: stream, Step: step || null, Stage: stage, "Micro-batch": microbatch };
  const card = (title, ...body) => h("div", { class: "card" }, h("h2", {}, title), ...body);
  return [
    card("Who waits for whom", ...waitsPicture(incident)),
    h("div", { class: "columns" }, card("Where", facts(place)), card("What it cost", facts(times)), changes.length > 0 && card("What the reroute changed", changes.slice(0, 16))),
  ];
}

const drawEvidence = ({ stack, log_tail, places }) => [
  h("h2", {}, places.length ? "The ranks' stacks" : "The culprit's stack"),
  stack ? block(stack) : empty("There is none for this kind of incident."),
  h("br"),
  h("h2", {}, "Its last log lines"),
  log_tail.length ? block(log_tail.join("\n")) : empty("It had printed nothing."),
];

async function download(id, index) {
  const report = await api(`jobs/${id}/incidents/${index}/report`);
  const href = URL.createObjectURL(new Blob([JSON.stringify(report, null, 1)], { type: "application/json" }));
  h("a", { href, download: `stageward-${id}-incident-${index}.json` }).click();
}
