// How kinds, times and numbers are put, and what an incident means for a person.

import { root } from "./api.js";

export const sentence = (text) => text[0].toUpperCase() + text.slice(1).replaceAll("_", " ");
export const number = (value) => value?.toLocaleString("en", { maximumSignificantDigits: 4 }) ?? null;
export const count = (value, noun) => `${value.toLocaleString("en")} ${noun}${value === 1 ? "" : "s"}`;
export const clock = (time) => new Date(time).toLocaleString([], { month: "short", day: "numeric", hour: "numeric", minute: "2-digit", second: "2-digit" });
export const between = (from, to) => (new Date(to) - new Date(from)) / 1000;
export const firstLine = (text) => text.split("\n")[0];
export const progress = ({ step, steps }) => [step, ...(steps ? [steps] : [])].map((each) => each.toLocaleString("en")).join(" / ");
export const hasEnded = (job) => job.ended_at !== null;
export const stateOf = (job) => (job.stopping ? "stopping" : job.state);
export const linkTo = (job, incident = null) => `${root}jobs/${job}${incident === null ? "" : `/incidents/${incident}`}`;
export const checkpointOf = (job, step) => `${job.output}/checkpoints/step-${String(step).padStart(8, "0")}`;

export function duration(seconds) {
  if (seconds === null) return null;
  if (seconds < 1) return `${(seconds * 1000).toFixed(seconds < 0.01 ? 1 : 0)} ms`;
  if (seconds < 100) return `${seconds.toFixed(1)} s`;
  return seconds < 6000 ? `${Math.round(seconds / 60)} min` : `${(seconds / 3600).toFixed(1)} h`;
}

/** The time that these incidents have lost. Those that one recovery has ended overlap, so they count once. */
export function timeLost(incidents) {
  const recoveries = Map.groupBy(incidents, ({ job, resumed_at }) => `${job} ${resumed_at}`);
  return [...recoveries.values()].reduce((sum, same) => sum + Math.max(...same.map((incident) => incident.lost_s ?? 0)), 0);
}

/** A tone and a few words for how an incident has ended, or that it has not. `isLatest` is whether none has followed it. */
export function standing(incident, jobState, isLatest) {
  if (incident.action === "fail") return ["bad", "✕ The job failed"];
  if (incident.kind === "replay_mismatch") return ["bad", "! A replayed step differed"];
  if (incident.action === "none") return ["warn", incident.kind === "straggler" ? "! Slower than it should be" : "! Nothing was restarted"];
  if (incident.resumed_at) return ["good", "✓ Recovered"];
  if (["failed", "stopped", "succeeded"].includes(jobState)) return ["bad", `✕ The job ${jobState} before it recovered`];
  return isLatest ? ["warn", "↻ Recovering"] : ["bad", "! Still hung"];
}

const ADVICE = { workload_error: "Look at its data, and at the layer.", straggler: "Nothing is urgent." };

/** The same with what to do about it, for an incident's own page. `alerts` are the job's. */
export function outlook(incident, index, job, alerts) {
  const isSlow = alerts.some((alert) => alert.state === "firing" && alert.kind === "slow_compute");
  const [tone, verdict] = standing(incident, job.state, index === job.incident_count - 1 && !isSlow);
  if (incident.action === "fail") return [tone, `${verdict}. It needs you.`, nextStep(job)];
  if (incident.kind === "replay_mismatch") return [tone, verdict, "Check the workload before you trust the result."];
  if (incident.action === "none") return [tone, verdict, ADVICE[incident.kind] ?? incident.outcome];
  if (!incident.resumed_at) {
    if (hasEnded(job)) return [tone, verdict, job.state === "failed" ? nextStep(job) : job.reason];
    if (job.waiting_for) return ["bad", "! Not yet recovered. It needs a node.", job.reason];
    return [tone, verdict, "No step has finished since."];
  }
  if (job.state === "failed") return ["bad", "✕ It recovered from this, but failed later.", firstLine(job.reason)];
  if (job.state === "recovering" || isSlow) return ["warn", "! It recovered from this, but is hung again.", "The job's page has the newest."];
  return [tone, `${verdict}. Nothing for you to do.`, ""];
}

/** What to do about a job that has failed. */
export function nextStep(job) {
  if (job.kind === "script") return "Mend the cause, and start the script again.";
  if (job.checkpoints?.length) return `Mend the cause, and submit it with 'resume: true' to go on from the checkpoint of step ${job.checkpoints.at(-1)}.`;
  if (job.refused) return "Mend the cause, and submit it again. It had not begun to train, so nothing is lost.";
  if (job.checkpoints) return "Mend the cause, and submit it again from the start, since it had not saved a checkpoint yet.";
  return `Mend the cause. If ${job.output}/checkpoints holds anything, 'resume: true' goes on from there.`;
}
