// Alerts, and which of them a person has to act on.

import { api } from "../api.js";
import { html } from "../vendor/htm-preact.js";
import { clock, linkTo, sentence } from "../words.js";
import { Action } from "./basics.js";
import { Stack } from "./stack.js";

const BEYOND_ITS_POWERS = ["waiting_for_spare", "node_quarantined", "replay_mismatch", "checkpoint_damaged", "checkpoint_failed", "output_failed"];

export const needsHuman = (alert) => alert.severity === "critical" || BEYOND_ITS_POWERS.includes(alert.kind);

export function Acknowledge({ alert, before = () => {} }) {
  const act = async () => (before(), api(`alerts/${alert.id}/acknowledge`, { method: alert.acknowledged_at ? "DELETE" : "POST" }));
  return html`
    <span class="row">
      ${alert.acknowledged_at && html`<span class="muted">Acknowledged</span>`}
      <${Action} key="button" act=${act}>${alert.acknowledged_at ? "Undo" : "Acknowledge"}<//>
    </span>
  `;
}

export function AlertNotice({ alert, before }) {
  const [tone, sign] = alert.state === "resolved" ? ["plain", "✓"] : needsHuman(alert) ? ["bad", "✕"] : ["warn", "!"];
  const hasFailed = alert.severity === "critical" && alert.incident !== null;
  return html`
    <div class="notice ${tone}" data-alert=${alert.id}>
      <div class="row">
        <div class="grow">
          <a href=${linkTo(alert.job, alert.incident)}><strong>${`${sign} ${sentence(alert.kind)} in ${alert.job_name}${hasFailed ? ", which has failed" : ""}`}</strong></a>
          <p>${alert.summary}</p>
          <p class="muted">${clock(alert.fired_at)} · job <code>${alert.job}</code></p>
        </div>
        <${Acknowledge} alert=${alert} before=${before} />
      </div>
      ${alert.stack && html`<${Stack} text=${alert.stack} isBrief />`}
    </div>
  `;
}
