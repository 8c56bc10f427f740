// How states, kinds and numbers are put. A state always has a sign and a word besides its colour.

import { h } from "./dom.js";

const STATES = {
  queued: ["plain", "○"], running: ["info", "▶"], recovering: ["warn", "↻"],
  succeeded: ["good", "✓"], failed: ["bad", "✕"], stopped: ["plain", "■"],
  ready: ["good", "✓"], draining: ["plain", "↓"], silent: ["bad", "✕"], quarantined: ["bad", "!"],
  live: ["good", "●"], offline: ["bad", "✕"],
};

export const sentence = (text) => text[0].toUpperCase() + text.slice(1).replaceAll("_", " ");
export const badge = (state) => h("span", { class: `badge ${STATES[state][0]}` }, `${STATES[state][1]} ${sentence(state)}`);
export const number = (value) => value?.toLocaleString("en", { maximumSignificantDigits: 4 }) ?? null;
export const clock = (time) => new Date(time).toLocaleString([], { dateStyle: "medium", timeStyle: "medium" });
export const between = (from, to) => (new Date(to) - new Date(from)) / 1000;
export const firstLine = (text) => text.split("\n")[0];
export const progress = ({ step, steps }) => [step, ...(steps ? [steps] : [])].map((count) => count.toLocaleString("en")).join(" / ");
export const hasEnded = (job) => job.ended_at !== null;

export function duration(seconds) {
  if (seconds === null) return null;
  if (seconds < 1) return `${(seconds * 1000).toFixed(seconds < 0.01 ? 1 : 0)} ms`;
  if (seconds < 100) return `${seconds.toFixed(1)} s`;
  return seconds < 6000 ? `${Math.round(seconds / 60)} min` : `${(seconds / 3600).toFixed(1)} h`;
}

/** Whether an incident is over, and whether anyone has to act: a tone, a heading, and what to do. */
export function outlook(incident, job) {
  if (incident.action === "fail") return ["bad", "✕ The job has failed. It needs you.", "Mend the cause, and resume from its last checkpoint."];
  if (incident.kind === "replay_mismatch") return ["bad", "! A replayed step came out differently.", "Check the workload before you trust the result."];
  if (incident.kind === "workload_error" && incident.action === "none") return ["warn", "! A step was skipped.", "Look at its data, and at the layer."];
  if (incident.action === "none") return ["warn", "! The job is slower than it should be.", "Nothing is urgent."];
  if (incident.resumed_at && job.state === "failed") return ["bad", "✕ It recovered from this, but failed later.", firstLine(job.reason)];
  if (incident.resumed_at) return ["good", "✓ Recovered. Nothing for you to do.", ""];
  if (hasEnded(job)) return ["bad", `✕ The job ${job.state} before it recovered.`, firstLine(job.reason)];
  if (job.waiting_for) return ["bad", "! Not yet recovered. It needs a node.", job.reason];
  return ["warn", "↻ Recovering by itself.", ""];
}
