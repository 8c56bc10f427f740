// What a node has last said of its GPUs and its links.

import { html } from "../vendor/htm-preact.js";
import { count } from "../words.js";

export const isAttached = (node) => ["ready", "draining", "quarantined"].includes(node.state);
export const hasHealth = (node) => Object.values(node.health).some((list) => list.length > 0);

export function Health({ node }) {
  if (!hasHealth(node)) return "not reported";
  const { problems, events, gpus, links } = node.health;
  const details = [...events, ...gpus.map(gpuInWords), ...links.map(linkInWords)];
  const parts = [
    gpus.length && count(gpus.length, "GPU"),
    links.length && count(links.length, "link"),
    events.length && count(events.length, "recent event"),
  ];
  return html`
    ${problems.map((problem) => html`<p class="toned warn">${`! ${problem}`}</p>`)}
    ${details.length > 0 && html`
      <details>
        <summary>${parts.filter(Boolean).join(", ")}${!isAttached(node) && ", as last heard"}</summary>
        ${details.map((detail) => html`<p>${detail}</p>`)}
      </details>
    `}
  `;
}

function gpuInWords(gpu) {
  const clauses = [
    gpu.fault || (gpu.in_use ? "in use" : "used by no rank"),
    gpu.throttled_by.length && `throttled by ${gpu.throttled_by.join(" and ")}`,
    gpu.corrected_errors && count(gpu.corrected_errors, "corrected error"),
    gpu.uncorrected_errors && count(gpu.uncorrected_errors, "uncorrected error"),
    gpu.remapped_rows && count(gpu.remapped_rows, "remapped row"),
  ];
  return `GPU ${gpu.number}: ${clauses.filter(Boolean).join(", ")}.`;
}

const linkInWords = ({ name, up, errors }) => `${name}: ${up ? "up" : "down"}, ${count(errors, "error")}.`;
