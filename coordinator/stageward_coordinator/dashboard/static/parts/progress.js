// How far a job has come: its figures now, and its charts over the steps.

import { api, now } from "../api.js";
import { useLive } from "../live.js";
import { html } from "../vendor/htm-preact.js";
import { between, duration, number, progress, whole } from "../words.js";
import { Facts } from "./basics.js";
import { Chart } from "./charts.js";

const MOST_STEPS = 4000;
const CHARTS = {
  Loss: { loss: "Training", eval_loss: "Evaluation" },
  "Learning rate": { learning_rate: "Rate" },
  Throughput: { tokens_per_s: "Tokens a second" },
  "Step time": { seconds: "Seconds" },
};

/** Returns the metrics of a job's steps. If the last known step has gone or changed, the job has gone back, and all are read anew. */
export function useSteps(id) {
  const stepsAfter = (step) => api(`jobs/${id}/metrics?after=${step}`);
  const { data = [] } = useLive(async (known = []) => {
    const last = known.at(-1);
    if (!last || known.length > MOST_STEPS) return stepsAfter(0); // The coordinator's own list is thinned out.
    const [lastAgain, ...more] = await stepsAfter(last.step - 1);
    if (JSON.stringify(lastAgain) !== JSON.stringify(last)) return stepsAfter(0);
    return more.length ? [...known, ...more] : known;
  });
  return data;
}

const percent = (share) => (share === null ? null : `${Math.floor(100 * Math.min(1, share))}%`);

/** Finished steps at their usual pace, over the time since the job started. */
function trainingShare(job, steps) {
  if (!steps.length) return null;
  const times = steps.map((line) => line.seconds).sort((a, b) => a - b);
  const usual = times[Math.floor((times.length - 1) / 2)];
  const finished = steps.at(-1).step - steps[0].step + 1;
  return (finished * usual) / Math.abs(between(job.started_at, job.ended_at ?? now()));
}

export function Figures({ job, steps }) {
  const timeLeft = duration(job.time_left_s);
  const figures = {
    Step: progress(job),
    Tokenised: percent(job.tokenised),
    Downloaded: percent(job.downloaded),
    Loss: number(job.loss),
    "Evaluation loss": number(job.eval_loss),
    "Learning rate": job.learning_rate?.toPrecision(3),
    "Tokens a second": number(job.tokens_per_s),
    "Step time": duration(job.step_s),
    "Time left": timeLeft && `${job.time_left_is_least ? "at least " : ""}${timeLeft}`,
    "Time spent training": percent(trainingShare(job, steps)),
    Ranks: whole(job.ranks),
  };
  return html`<section class="card"><${Facts} of=${figures} /></section>`;
}

/** A chart appears once there is something to put in it. Of a script, only the steps' times are known. */
export function Charts({ steps, incidents }) {
  const isKnown = ([key]) => steps.some((line) => typeof line[key] === "number");
  function chart([title, possible]) {
    const series = Object.entries(possible).filter(isKnown);
    if (!series.length) return null;
    return html`<${Chart} key=${title} title=${title} series=${Object.fromEntries(series)} steps=${steps} incidents=${incidents} />`;
  }
  return html`<div class="columns charts">${Object.entries(CHARTS).map(chart)}</div>`;
}
