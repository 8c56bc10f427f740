// Who computes and who waits: a card for each of a few ranks, and a shape for each of thousands.

import { api } from "../api.js";
import { useLive } from "../live.js";
import { html, useState } from "../vendor/htm-preact.js";
import { Card, Field } from "./basics.js";

const FEW = 24;
const RARE = 8;
const COLUMNS = 128;
const SIGNS = { silent: ["bad", "◆"], computing: ["info", "■"], waiting: ["plain", "○"] };
const SHAPES = { silent: "m5,-2l7,7l-7,7l-7,-7z", computing: "m1,1h8v8h-8z", waiting: "m3.5,3.5h3v3h-3z" };

export function Ranks({ id }) {
  const { data } = useLive(() => api(`jobs/${id}/ranks`));
  const [asked, setAsked] = useState("");
  if (!data?.states.length) return null;
  const { states, activities, nodes } = data;
  const inState = Map.groupBy(states.keys(), (rank) => states[rank]);
  const legend = Object.entries(SIGNS).map(([state, [tone, sign]]) => html`<span><span class="toned ${tone}">${sign}</span> ${inState.get(state)?.length ?? 0} ${state}</span>`);
  const card = (rank) => html`
    <div key=${rank} class="notice ${SIGNS[states[rank]][0]}">
      <strong>${`${SIGNS[states[rank]][1]} Rank ${rank}`}</strong> ${states[rank]}
      <p class="muted" title=${activities[rank]}>${`${activities[rank]} · ${nodes[rank]}`}</p>
    </div>
  `;
  if (states.length <= FEW) return html`<${Card} title="Ranks" aside=${legend}><div class="rank-map">${[...states.keys()].map(card)}</div><//>`;

  // Among thousands, the few that differ from the rest are the ones to name.
  const computing = inState.get("computing") ?? [];
  const named = new Set([...(inState.get("silent") ?? []).slice(0, RARE), ...(computing.length <= RARE ? computing : [])]);
  if (asked !== "" && states[asked]) named.add(Number(asked));
  const shapes = (state) => inState.get(state)?.map((rank) => `M${10 * (rank % COLUMNS)},${10 * Math.floor(rank / COLUMNS)}${SHAPES[state]}`).join("");
  return html`
    <${Card} title="Ranks" aside=${legend}>
      <div class="rank-map">${[...named].map(card)}</div>
      <svg class="rank-shapes" viewBox="-2 -2 ${10 * COLUMNS + 4} ${10 * Math.ceil(states.length / COLUMNS) + 4}" role="img" aria-label="One shape for each rank, ${COLUMNS} to a row">
        ${Object.entries(SIGNS).map(([state, [tone]]) => html`<path class=${tone} d=${shapes(state) ?? ""} />`).reverse()}
      </svg>
      <${Field} label="Look a rank up"><input type="number" min="0" max=${states.length - 1} onInput=${(event) => setAsked(event.target.value)} /><//>
    <//>
  `;
}
