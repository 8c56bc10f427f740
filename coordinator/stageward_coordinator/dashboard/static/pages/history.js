// The incidents of all jobs, by node, kind and time, with what they have cost.

import { all } from "../api.js";
import { useLive, useQuery, useTitle } from "../live.js";
import { Choice, Empty, Field, Pager } from "../parts/basics.js";
import { IncidentTable, incidentKey, nodesOf } from "../parts/tables.js";
import { html } from "../vendor/htm-preact.js";
import { count, duration, sentence, timeLost } from "../words.js";

const [PAGE, EVERY_MS] = [25, 2000];

/** A field for a date and a time gives the browser's local time, and nothing while it is half filled in. */
const instant = (local) => (Number.isNaN(Date.parse(local)) ? null : new Date(local).toISOString());

export function HistoryPage() {
  const [{ job, node, kind, since, until, after }, change] = useQuery();
  const filter = (changes) => change({ ...changes, after: "" });
  const { data } = useLive(() => all("incidents", { job, since: instant(since), until: instant(until) }, incidentKey), [job, since, until], EVERY_MS);
  useTitle("Incidents");
  const incidents = data ?? [];
  const found = incidents.filter((each) => (!kind || each.kind === kind) && (!node || nodesOf(each).includes(node)));
  const start = found.findIndex((each) => incidentKey(each) === after) + 1;
  const shown = found.slice(start, start + PAGE);
  const options = (values, chosen, words) => [["", "All"], ...[...new Set([...values, chosen])].filter(Boolean).sort().map((each) => [each, words(each)])];
  const time = (label, key, value) => html`
    <${Field} label=${label}><input type="datetime-local" defaultValue=${value} onChange=${(event) => filter({ [key]: event.target.value })} /><//>
  `;
  return html`
    <div class="row">
      <h1 class="grow">Incidents${job && html` of job <code>${job}</code>`}</h1>
      ${data && html`<p class="lead">${count(found.length, "incident")}${timeLost(found) > 0 && `, ${duration(timeLost(found))} lost`}</p>`}
    </div>
    <section class="card">
      <div class="row filters">
        <${Choice} label="Node" value=${node} choose=${(node) => filter({ node })} options=${options(incidents.flatMap(nodesOf), node, String)} />
        <${Choice} label="Kind" value=${kind} choose=${(kind) => filter({ kind })} options=${options(incidents.map((each) => each.kind), kind, sentence)} />
        ${time("From", "since", since)}${time("Until", "until", until)}
      </div>
      ${shown.length ? html`<${IncidentTable} incidents=${shown} />` : html`<${Empty}>${data && "There is no such incident."}<//>`}
      <${Pager} after=${after} last=${shown.length && incidentKey(shown.at(-1))} hasMore=${start + PAGE < found.length} go=${(after) => change({ after })} />
    </section>
  `;
}
