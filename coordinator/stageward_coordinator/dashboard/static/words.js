// How kinds, times and numbers are put.

import { root } from "./api.js";

export const CAUSES = {
  host_memory: "the host's memory ran out",
  gpu_memory: "the GPU's memory ran out",
  shared_memory: "shared memory ran out",
  gpu_fault: "a faulty or slow device",
  network: "the network",
  storage: "storage that is full or has failed",
  data: "the data, or its loading",
  code: "the job's own code",
};

export const sentence = (text) => text[0].toUpperCase() + text.slice(1).replaceAll("_", " ");
export const number = (value) => value?.toLocaleString("en", { maximumSignificantDigits: 4 }) ?? null;
export const whole = (value) => value.toLocaleString("en");
export const count = (value, noun) => `${whole(value)} ${noun}${value === 1 ? "" : "s"}`;
export const clock = (time) => new Date(time).toLocaleString([], { month: "short", day: "numeric", hour: "numeric", minute: "2-digit", second: "2-digit" });
export const between = (from, to) => (new Date(to) - new Date(from)) / 1000;
export const firstLine = (text) => text.split("\n")[0];
export const clip = (text, length) => (text.length > length ? `${text.slice(0, length - 1)}…` : text);
export const progress = ({ step, steps, step_is_since_restart }) => whole(step) + (steps ? ` / ${whole(steps)}` : "") + (step_is_since_restart ? " since its restart" : "");
export const hasEnded = (job) => job.ended_at !== null;
export const stateOf = (job) => (job.stopping ? "stopping" : job.state);
export const linkTo = (job, incident = null) => `${root}jobs/${job}${incident === null ? "" : `/incidents/${incident}`}`;
export const checkpointOf = (job, step) => `${job.output}/checkpoints/step-${String(step).padStart(8, "0")}`;

/** As "Rank 3" or "Ranks 0, 2 and 4 to 63". */
export function nameRanks(ranks) {
  const runs = [];
  for (const rank of ranks.toSorted((a, b) => a - b)) {
    if (runs.at(-1)?.at(-1) === rank - 1) runs.at(-1).push(rank);
    else runs.push([rank]);
  }
  const names = runs.flatMap((run) => (run.length > 3 ? `${run[0]} to ${run.at(-1)}` : run.map(String)));
  return `${ranks.length === 1 ? "Rank" : "Ranks"} ${new Intl.ListFormat("en-GB").format(names)}`;
}

export function duration(seconds) {
  if (seconds === null) return null;
  if (seconds < 1) return `${(seconds * 1000).toFixed(seconds < 0.01 ? 1 : 0)} ms`;
  if (seconds < 100) return `${seconds.toFixed(1)} s`;
  return seconds < 6000 ? `${Math.round(seconds / 60)} min` : `${(seconds / 3600).toFixed(1)} h`;
}

/** A duration, or nothing for one that was never measured, which the records give as next to no time. */
export const measured = (seconds) => (seconds > 0.002 ? duration(seconds) : null);

/** The time that these incidents have lost, in words. Those that one recovery has ended overlap, so they count once. */
export function timeLost(incidents) {
  const recoveries = Map.groupBy(incidents, ({ job, resumed_at }) => `${job} ${resumed_at}`);
  const known = measured([...recoveries.values()].reduce((sum, same) => sum + Math.max(...same.map((incident) => incident.lost_s ?? 0)), 0));
  return known && incidents.some((incident) => incident.steps_lost === null) ? `at least ${known}` : known;
}
