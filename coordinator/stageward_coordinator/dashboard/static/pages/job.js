import { alertNotice } from "../alerts.js";
import { api } from "../api.js";
import { chart } from "../charts.js";
import { action, block, empty, facts, h, part, table } from "../dom.js";
import { rankMap } from "../ranks.js";
import { timelines } from "../timeline.js";
import { badge, between, clock, duration, firstLine, hasEnded, number, outlook, progress, sentence } from "../words.js";

const [TIMELINE_EVERY_MS, MOST_STEPS, MOST_LINES] = [3000, 4000, 1000];

export function jobPage(id) {
  const [heading, figures, incidents, ranks, timeline] = [drawHeading, drawFigures, drawIncidents, rankMap, timelines].map((draw) => part("card", draw));
  const charts = [chart("Loss", "loss", "Loss"), chart("Throughput", "tokens_per_s", "Tokens a second"), chart("Step time", "seconds", "Seconds")];
  const logs = logView(id);
  let [steps, timelineAt] = [[], 0];
  return {
    parts: [heading, figures, h("div", { class: "columns" }, charts), incidents, ranks, timeline, logs],
    async refresh() {
      if (steps.length > MOST_STEPS) steps = []; // The coordinator's own list is thinned out.
      const routes = [`jobs/${id}`, `alerts?job=${id}&state=firing`, `jobs/${id}/ranks`, `jobs/${id}/metrics?after=${steps.at(-1)?.step ?? 0}`];
      const [job, alerts, rankStates, more] = await Promise.all(routes.map((route) => api(route)));
      steps.push(...more);
      document.title = `${job.name}: ${job.state}`;
      const { kind, name, state, reason, waiting_for, warnings, plan, ended_at } = job;
      heading.show({ id, kind, name, state, reason, warnings, plan, ended_at }, alerts);
      figures.show(job, trainingShare(job, steps));
      incidents.show({ id, state, reason, waiting_for, ended_at }, job.incidents);
      ranks.show(rankStates);
      for (const each of [charts[0], charts[1], timeline]) each.hidden = kind === "script"; // Only its steps are known.
      for (const each of charts) each.show(steps, job.incidents);
      await logs.refresh();
      if (!timeline.hidden && Date.now() - timelineAt > TIMELINE_EVERY_MS) {
        timeline.show(await api(`jobs/${id}/timeline`));
        timelineAt = Date.now();
      }
    },
  };
}

/** Finished steps at their usual pace, over the time since the job started. */
function trainingShare(job, steps) {
  if (!steps.length) return null;
  const usual = steps.map((line) => line.seconds).sort((a, b) => a - b)[Math.floor((steps.length - 1) / 2)];
  const share = ((steps.at(-1).step - steps[0].step + 1) * usual) / between(job.started_at, job.ended_at ?? new Date());
  return `${Math.round(100 * Math.min(1, Math.max(0, share)))}%`;
}

function drawHeading(job, alerts) {
  const stop = async () => confirm(job.kind === "script" ? "Send this script SIGTERM?" : "Save a checkpoint and stop this job?") && api(`jobs/${job.id}/stop`, "POST");
  const { plan } = job;
  return [
    h("div", { class: "row" }, h("h1", {}, job.name), badge(job.state), h("code", { class: "muted grow" }, job.id), !hasEnded(job) && action("Stop", stop)),
    job.reason && h("p", {}, firstLine(job.reason)),
    plan && h("p", { class: "muted" }, `Plan: ${plan.schedule}, ${plan.layers_per_stage.length} stages. ${plan.reason}`),
    alerts.map(alertNotice),
    job.warnings.map((warning) => h("p", { class: "notice warn" }, `! ${warning}`)),
  ];
}

const drawFigures = (job, share) =>
  facts({
    Step: progress(job),
    Tokenised: job.tokenised === null ? null : `${Math.floor(100 * job.tokenised)}%`,
    Loss: number(job.loss),
    "Learning rate": job.learning_rate?.toPrecision(3) ?? null,
    "Tokens a second": number(job.tokens_per_s),
    "Step time": duration(job.step_s),
    "Time left": job.steps && job.step_s && !hasEnded(job) ? duration((job.steps - job.step) * job.step_s) : null,
    "Time spent training": share,
    Ranks: job.ranks,
  });

function drawIncidents(job, incidents) {
  const row = (incident, index) => [
    h("a", { href: `/jobs/${job.id}/incidents/${index}` }, sentence(incident.kind)),
    incident.step,
    incident.rank ?? "several",
    clock(incident.detected_at),
    outlook(incident, job)[1],
  ];
  const rows = incidents.map(row).reverse();
  const legend = h("p", { class: "muted" }, "Dashed lines mark these in the charts.");
  return [h("h2", {}, "Incidents"), rows.length ? [table(["Kind", "Step", "Rank", "Detected", "Outcome"], rows), legend] : empty("✓ None.")];
}

function logView(id) {
  const [text, nothing] = [block(""), empty("The ranks have printed nothing.")];
  const element = h("section", { class: "card" }, h("h2", {}, "Logs"), nothing, text);
  let after = 0;
  element.refresh = async () => {
    const lines = await api(`jobs/${id}/logs?after=${after}`);
    const atEnd = text.scrollTop + text.clientHeight >= text.scrollHeight - 4;
    after = lines.at(-1)?.number ?? after;
    text.append(...lines.map((line) => `[rank ${line.rank}] ${line.text}\n`));
    while (text.childNodes.length > MOST_LINES) text.firstChild.remove();
    [nothing.hidden, text.hidden] = [after > 0, after === 0];
    if (atEnd) text.scrollTop = text.scrollHeight;
  };
  return element;
}
