// The nodes, with those that need attention first, and what an operator can do about them.

import { api, root, withQuery } from "../api.js";
import { Frame } from "../live.js";
import { html, useContext, useState } from "../vendor/htm-preact.js";
import { clock, duration } from "../words.js";
import { Action, Badge, Card, Empty, Table } from "./basics.js";
import { Health, hasHealth, isAttached } from "./health.js";

const FEW = 12;

export const needsAttention = (node) => Boolean(node.quarantine) || node.state === "silent";

const remove = (node, what) => () => api(`nodes/${encodeURIComponent(node.name)}${what}`, { method: "DELETE" });
const historyOf = (node) => withQuery(`${root}incidents`, { node: node.name });

function heartbeat(node) {
  const { heard_at, heartbeat_age_s } = node;
  if (isAttached(node)) return "just now";
  return heard_at && node.state !== "reconnecting" ? `${clock(heard_at)}, ${duration(Math.floor(heartbeat_age_s) || 1)} ago` : "before this coordinator started";
}

export function NodeNotice({ node }) {
  const { quarantine, state } = node;
  return html`
    <div class="notice row bad" data-node=${node.name}>
      <div class="grow">
        <a href=${historyOf(node)}><strong>${`✕ Node ${node.name} is ${state === "silent" ? "lost" : "quarantined"}`}</strong></a>
        ${state === "silent" && html`<p>Its last heartbeat: ${heartbeat(node)}. Start its agent again, or forget it if it has gone for good.</p>`}
        ${quarantine && html`<p>${quarantine.reason} ${quarantine.failed_check}</p>`}
      </div>
      ${quarantine && html`<${Action} act=${remove(node, "/quarantine")}>Clear the quarantine<//>`}
      ${state === "silent" && html`<${Action} act=${remove(node, "")}>Forget<//>`}
    </div>
  `;
}

const COLUMNS = {
  Node: (node) => html`<a href=${historyOf(node)}>${node.name}</a>`,
  State: (node) => html`<${Badge} state=${node.state} /> ${node.state === "drained" && html`<${Action} act=${remove(node, "")}>Forget<//>`}`,
  "Slots in use": (node) => `${node.slots - node.free_slots} of ${node.slots}`,
  "Last heartbeat": heartbeat,
  "Remembered reroute": (node) => (node.rerouted ? html`${node.rerouted} <${Action} act=${remove(node, "/reroute")}>Clear<//>` : "none"),
};

export function Nodes({ nodes }) {
  const [showsAll, setShowsAll] = useState(false);
  const urgency = (node) => 2 * (node.state !== "ready") + Boolean(node.rerouted || node.health.problems.length);
  const shown = nodes.toSorted((a, b) => urgency(b) - urgency(a)).slice(0, showsAll ? undefined : FEW);
  const ready = nodes.filter((node) => node.state === "ready").length;
  const columns = { ...COLUMNS };
  if (nodes.some(hasHealth)) columns.Health = (node) => html`<${Health} node=${node} />`;
  if (!nodes.length) return html`<${Card} title="Nodes"><${FirstNode} /><//>`;
  return html`
    <${Card} title="Nodes" aside=${html`<span class="muted">${`${ready} of ${nodes.length} ready`}</span>`}>
      <${Table} items=${shown} keyOf=${(node) => node.name} columns=${columns} />
      ${shown.length < nodes.length && html`<button onClick=${() => setShowsAll(true)}>Show all nodes</button>`}
    <//>
  `;
}

function FirstNode() {
  const { grpc, tls, agent_token } = useContext(Frame).session;
  const address = grpc.replace(/^(0\.0\.0\.0|\[::\]):/, `${location.hostname}:`);
  const token = agent_token ? `STAGEWARD_TOKEN=${agent_token}` : "STAGEWARD_TOKEN_FILE=agent-token";
  const needed = [!agent_token && "the coordinator's file agent-token", tls && "the certificate of its authority as ca.pem"].filter(Boolean);
  return html`
    <${Empty}>No nodes yet. Run this on each${needed.length > 0 && `, in a folder that has ${needed.join(" and ")}`}:<//>
    <code class="command">${`${token}${tls ? " STAGEWARD_TLS_CA=ca.pem" : ""} stageward worker --coordinator '${address}'`}</code>
  `;
}
