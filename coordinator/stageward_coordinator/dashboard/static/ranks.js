// Who computes and who waits: a card for each of a few ranks, and a shape for each of thousands.

import { empty, h } from "./dom.js";

const FEW = 24;
const SIGNS = { computing: ["info", "■"], waiting: ["plain", "○"], silent: ["bad", "◆"] };

export function rankMap({ states, activities, nodes }) {
  if (!states.length) return [h("h2", {}, "Ranks"), empty("No rank is running.")];
  const describe = (rank) => `Rank ${rank} on ${nodes[rank]}: ${states[rank]}, ${activities[rank]}`;
  const ranksIn = (state) => [...states.keys()].filter((rank) => states[rank] === state);
  const legend = Object.keys(SIGNS).map((state) => h("span", {}, h("span", { class: `cell ${state}` }), ` ${ranksIn(state).length} ${state}`));
  const heading = h("div", { class: "row" }, h("h2", { class: "grow" }, "Ranks"), legend);
  if (states.length <= FEW) {
    const card = (state, rank) =>
      h("div", { class: `notice ${SIGNS[state][0]}` }, h("strong", {}, `${SIGNS[state][1]} Rank ${rank}`), ` ${state}`, h("p", { class: "muted" }, `${activities[rank]} · ${nodes[rank]}`));
    return [heading, h("div", { class: "rank-map" }, states.map(card))];
  }
  // Among thousands, the few that differ from the rest are the ones to name.
  const rare = ["silent", "computing"].map(ranksIn).filter((ranks) => ranks.length <= 8).flat();
  const cells = states.map((state, rank) => h("span", { class: `cell ${state}`, title: describe(rank) }));
  return [heading, rare.map((rank) => h("p", {}, describe(rank))), h("div", { class: "rank-map dense", role: "img", "aria-label": "One shape for each rank, in order" }, cells)];
}
