// The stacks of a running job's ranks, read when someone asks.

import { api, now } from "../api.js";
import { html, useState } from "../vendor/htm-preact.js";
import { clock, hasEnded } from "../words.js";
import { Action, Card } from "./basics.js";
import { Stacks } from "./stack.js";

/** The coordinator waits for some seconds for a node that does not answer. */
const PATIENCE_MS = 20_000;

export function StacksOnDemand({ job }) {
  const [reading, setReading] = useState(null);
  const hasRanks = job.state !== "queued" && !hasEnded(job);
  if (!hasRanks && !reading) return null;
  async function read() {
    const { groups } = await api(`jobs/${job.id}/stacks`, { patienceMs: PATIENCE_MS });
    setReading({ groups, at: now() });
  }
  return html`
    <${Card} title="Stacks" aside=${hasRanks && html`<${Action} act=${read} forAnyone>Read the stacks now<//>`}>
      <p class="muted">${reading ? `As they were at ${clock(reading.at)}.` : "See where each rank is. The job runs on."}</p>
      ${reading && html`<${Stacks} groups=${reading.groups} isBrief />`}
    <//>
  `;
}
