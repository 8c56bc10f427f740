// Alerts as notices, and their acknowledgement.

import { all, api, now } from "../api.js";
import { html } from "../vendor/htm-preact.js";
import { needsHuman } from "../verdicts.js";
import { between, clock, duration, linkTo, sentence } from "../words.js";
import { Action } from "./basics.js";
import { Stacks } from "./stack.js";

export const loadAlerts = (filters) => all("alerts", filters, (alert) => alert.id);

export function Acknowledge({ alert, before = () => {} }) {
  function act() {
    before();
    return api(`alerts/${alert.id}/acknowledge`, { method: alert.acknowledged_at ? "DELETE" : "POST" });
  }
  return html`
    <span class="row">
      ${alert.acknowledged_at && html`<span class="muted">Acknowledged</span>`}
      <${Action} key="button" act=${act}>${alert.acknowledged_at ? "Undo" : "Acknowledge"}<//>
    </span>
  `;
}

/** An alert as an item for `Notices`. `before` is called as it is acknowledged, or as that is undone. */
export const noticeOf = (alert, before) => ({
  key: alert.id,
  isAcknowledged: Boolean(alert.acknowledged_at),
  view: html`<${AlertNotice} alert=${alert} before=${before} />`,
});

function AlertNotice({ alert, before }) {
  const ageS = Math.max(0, between(alert.fired_at, now()));
  const [tone, sign] = alert.state === "resolved" ? ["plain", "✓"] : needsHuman(alert) ? ["bad", "✕"] : ["warn", "!"];
  const hasFailed = alert.severity === "critical" && alert.incident !== null;
  return html`
    <div class="notice ${tone}" data-alert=${alert.id}>
      <div class="row">
        <div class="grow">
          <a href=${linkTo(alert.job, alert.incident)}><strong>${`${sign} ${sentence(alert.kind)} in ${alert.job_name}${hasFailed ? ", which has failed" : ""}`}</strong></a>
          <p>${alert.summary}</p>
          <p class="muted">${`Raised ${clock(alert.fired_at)}, ${duration(ageS)} ago`} · job <code>${alert.job}</code></p>
        </div>
        <${Acknowledge} alert=${alert} before=${before} />
      </div>
      <${Stacks} groups=${alert.stacks} text=${alert.stack} isBrief />
    </div>
  `;
}
