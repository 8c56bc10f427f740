import { alertNotice } from "../alerts.js";
import { api } from "../api.js";
import { empty, h, part, table } from "../dom.js";
import { badge, firstLine, number, progress } from "../words.js";

export function overviewPage() {
  const alerts = part("card", drawAlerts);
  const jobs = part("card", drawJobs);
  const nodes = part("card", drawNodes);
  alerts.setAttribute("aria-live", "polite");
  return {
    parts: [h("h1", {}, "Overview"), alerts, jobs, nodes],
    async refresh() {
      const answers = await Promise.all(["alerts?state=firing", "jobs?limit=50", "nodes?limit=1000"].map((route) => api(route)));
      document.title = `${answers[0].length ? `(${answers[0].length}) ` : ""}Stageward`;
      alerts.show(answers[0]);
      jobs.show(answers[1]);
      nodes.show(answers[2].map((node) => ({ ...node, heartbeat_age_s: Math.floor(node.heartbeat_age_s) })));
    },
  };
}

const drawAlerts = (alerts) => [h("h2", {}, "Open alerts"), alerts.length ? alerts.map(alertNotice) : empty("✓ Nothing needs you.")];

function drawJobs(jobs) {
  const row = (job) => [
    [h("a", { href: `/jobs/${job.id}` }, job.name), job.state !== "stopped" && job.reason && h("p", { class: "muted" }, firstLine(job.reason))],
    badge(job.state),
    [job.steps > 0 && h("progress", { value: job.step, max: job.steps, "aria-label": "Steps" }), progress(job)],
    number(job.loss),
    job.ranks,
    job.incidents.length ? h("a", { href: `/jobs/${job.id}/incidents/${job.incidents.length - 1}` }, job.incidents.length) : "none",
  ];
  const headings = ["Job", "State", "Progress", "Loss", "Ranks", "Incidents"];
  return [h("h2", {}, "Jobs"), jobs.length ? table(headings, jobs.map(row)) : empty("No jobs yet. Send one with ", h("code", {}, "stageward submit job.yaml"))];
}

function drawNodes(nodes) {
  const trouble = (node) => (node.state !== "ready") + Boolean(node.rerouted);
  const row = (node) => [
    node.name,
    [badge(node.state), node.quarantine ? ` ${node.quarantine.reason}` : ""],
    `${node.slots - node.free_slots} of ${node.slots}`,
    node.heartbeat_age_s ? `${node.heartbeat_age_s} s ago` : "just now",
    node.rerouted ? `↪ ${node.rerouted}` : "none",
  ];
  const headings = ["Node", "State", "Slots in use", "Heartbeat", "Remembered reroute"];
  const rows = nodes.toSorted((a, b) => trouble(b) - trouble(a)).map(row);
  return [h("h2", {}, "Nodes"), nodes.length ? table(headings, rows) : empty("No nodes yet. Start ", h("code", {}, "stageward worker"), " on each.")];
}
