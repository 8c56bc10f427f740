// What alerts and incidents mean for a person: whether they are over, and what to do about them.

import { firstLine, hasEnded } from "./words.js";

const BEYOND_ITS_POWERS = ["waiting_for_spare", "node_quarantined", "replay_mismatch", "checkpoint_damaged", "checkpoint_failed", "output_failed"];
export const HANGS = ["deadlock", "stuck_transfer", "stuck_compute", "collective_mismatch", "unexplained_stall"];
const LEFT_ALONE = { straggler: "! Slower than it should be", loss_spike: "! The step was kept" };
const ADVICE = {
  workload_error: "Look at its data, and at the layer.",
  straggler: "Nothing is urgent.",
  loss_spike: "Look at that step's data.",
};

export const needsHuman = (alert) => alert.severity === "critical" || BEYOND_ITS_POWERS.includes(alert.kind);

/** A tone and a few words for how an incident has ended, or that it has not. `isLatest` is whether none has followed it. */
export function standing(incident, jobState, isLatest) {
  if (incident.action === "fail") return ["bad", "✕ The job failed"];
  if (incident.kind === "replay_mismatch") return ["bad", "! A replayed step differed"];
  if (incident.action === "none") return ["warn", LEFT_ALONE[incident.kind] ?? "! Nothing was restarted"];
  if (incident.action === "rerun") return ["good", "✓ Healed by running the step again"];
  if (incident.healed_at) return ["good", "✓ Recovered"];
  if (["failed", "stopped", "succeeded"].includes(jobState)) return ["bad", `✕ The job ${jobState} before it recovered`];
  if (!isLatest) return ["bad", "! Not yet recovered"];
  if (!incident.resumed_at) return ["warn", "↻ Recovering"];
  return ["warn", incident.steps_lost ? "↻ Redoing its lost steps" : "↻ Running again"];
}

/** The same with what to do about it, for an incident's own page. `alerts` are the job's. */
export function outlook(incident, index, job, alerts) {
  const firing = alerts.filter((alert) => alert.state === "firing");
  const isSlow = firing.some((alert) => alert.kind === "slow_compute");
  const [tone, verdict] = standing(incident, job.state, index === job.incident_count - 1);
  if (incident.action === "fail") return [tone, `${verdict}. It needs you.`, nextStep(job)];
  if (incident.kind === "replay_mismatch") return [tone, verdict, "Check the workload before you trust the result."];
  if (incident.action === "none") return [tone, verdict, ADVICE[incident.kind] ?? ""];
  if (!incident.healed_at) {
    if (hasEnded(job)) return [tone, verdict, job.state === "failed" ? nextStep(job) : job.reason];
    if (job.waiting_for) return ["bad", "! Not yet recovered. It needs a node.", job.reason];
    if (incident.resumed_at && incident.steps_lost === null) return [tone, verdict, "So it is not known either whether it has got past this step."];
    if (incident.resumed_at) return [tone, verdict, "It runs again, but has not got past this step yet."];
    if (isSlow && HANGS.includes(incident.kind)) return ["bad", "! Still hung", "No step has finished since."];
    return [tone, verdict, "No step has finished since."];
  }
  if (job.state === "failed") return ["bad", "✕ It recovered from this, but failed later.", firstLine(job.reason)];
  const urgent = firing.find(needsHuman);
  if (urgent) return ["warn", "! It recovered from this, but something still needs you.", urgent.summary];
  if (job.state === "recovering") return ["warn", "! It recovered from this, but is recovering again.", "The job's page has the newest."];
  if (isSlow) return ["warn", "! It recovered from this, but is slow or hung now.", "The job's page has the newest."];
  return [tone, `${verdict}. Nothing for you to do.`, ""];
}

/** What to do about a job that has failed. */
export function nextStep(job) {
  if (job.kind === "script") return "Mend the cause, and start the script again.";
  if (job.checkpoints?.length) return `Mend the cause, and submit it with 'resume: true' to go on from the checkpoint of step ${job.checkpoints.at(-1)}.`;
  if (job.refused) return "Mend the cause, and submit it again. It had not begun to train, so nothing is lost.";
  if (job.checkpoints) return "Mend the cause, and submit it again from the start, since it has no checkpoint.";
  return `Mend the cause. If ${job.output}/checkpoints holds anything, 'resume: true' goes on from there.`;
}
