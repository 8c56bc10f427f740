import { api } from "./api.js";
import { action, block, h } from "./dom.js";
import { clock, sentence } from "./words.js";

export const acknowledge = (alert) =>
  alert.acknowledged_at
    ? h("span", { class: "muted" }, "Acknowledged")
    : action("Acknowledge", () => api(`alerts/${alert.id}/acknowledge`, "POST"));

export function alertNotice(alert) {
  const href = `/jobs/${alert.job}${alert.incident === null ? "" : `/incidents/${alert.incident}`}`;
  const [tone, sign] = alert.severity === "critical" ? ["bad", "✕ Needs you:"] : ["warn", "!"];
  const text = [
    h("a", { href }, h("strong", {}, `${sign} ${sentence(alert.kind)} in ${alert.job_name}`)),
    h("p", {}, alert.summary),
    h("p", { class: "muted" }, clock(alert.fired_at)),
    alert.stack && h("details", {}, h("summary", {}, "Stack"), block(alert.stack)),
  ];
  return h("div", { class: `notice row ${tone}`, "data-alert": alert.id }, h("div", { class: "grow" }, text), acknowledge(alert));
}
