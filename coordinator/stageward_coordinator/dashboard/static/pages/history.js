// The incidents of all jobs, by node, kind and time, with what they have cost.

import { all } from "../api.js";
import { useLive, useTitle } from "../live.js";
import { Choice, Empty, Field } from "../parts/basics.js";
import { Pager } from "../parts/pager.js";
import { IncidentTable, incidentKey, nodesOf } from "../parts/tables.js";
import { useQuery } from "../query.js";
import { html } from "../vendor/htm-preact.js";
import { count, sentence, timeLost } from "../words.js";

const PAGE = 25;
const EVERY_MS = 2000;
const REST_OF_MINUTE_MS = 59_999;

/** A field for a date and a time gives the browser's local time, and nothing while it is half filled in. */
function instant(local, laterMs = 0) {
  const time = Date.parse(local);
  return Number.isNaN(time) ? null : new Date(time + laterMs).toISOString();
}

export function HistoryPage() {
  const { query, filter, turn } = useQuery();
  const { job, node, kind, since, until, after } = query;
  const wanted = { job, since: instant(since), until: instant(until, REST_OF_MINUTE_MS) };
  const { data } = useLive(() => all("incidents", wanted, incidentKey), [job, since, until], EVERY_MS);
  useTitle("Incidents");
  const incidents = data ?? [];
  const found = incidents.filter((each) => (!kind || each.kind === kind) && (!node || nodesOf(each).includes(node)));
  const lost = timeLost(found);
  const start = found.findIndex((each) => incidentKey(each) === after) + 1;
  const shown = found.slice(start, start + PAGE);
  const options = (values, chosen, words) => [["", "All"], ...[...new Set([...values, chosen])].filter(Boolean).sort().map((each) => [each, words(each)])];
  const time = (label, key, value) => html`
    <${Field} label=${label}><input type="datetime-local" defaultValue=${value} onChange=${(event) => filter({ [key]: event.target.value })} /><//>
  `;
  return html`
    <div class="row">
      <h1 class="grow">Incidents${job && html` of job <code>${job}</code>`}</h1>
      ${data && html`<p class="lead">${count(found.length, "incident")}${lost && `, ${lost} lost`}</p>`}
    </div>
    <section class="card">
      <div class="row filters">
        <${Choice} label="Node" value=${node} choose=${(node) => filter({ node })} options=${options(incidents.flatMap(nodesOf), node, String)} />
        <${Choice} label="Kind" value=${kind} choose=${(kind) => filter({ kind })} options=${options(incidents.map((each) => each.kind), kind, sentence)} />
        ${time("From", "since", since)}${time("Until", "until", until)}
      </div>
      ${shown.length ? html`<${IncidentTable} incidents=${shown} />` : html`<${Empty}>${data && "There is no such incident."}<//>`}
      <${Pager} query=${query} turn=${turn} last=${shown.length && incidentKey(shown.at(-1))} hasMore=${start + PAGE < found.length} />
    </section>
  `;
}
