// All jobs, to search and to page through.

import { page } from "../api.js";
import { useLive, useQuery, useTitle } from "../live.js";
import { Empty, Field, Pager } from "../parts/basics.js";
import { JobTable } from "../parts/tables.js";
import { html } from "../vendor/htm-preact.js";

export function JobsPage() {
  const [{ search = "", after }, change] = useQuery();
  const { data, refusal } = useLive(() => page("jobs", { search, after, incidents: false, limit: 25 }), [search, after]);
  useTitle("Jobs");
  return html`
    <h1>Jobs</h1>
    <section class="card">
      <div class="row filters">
        <${Field} label="Search by name, id or state">
          <input type="search" value=${search} onInput=${(event) => change({ search: event.target.value, after: "" })} />
        <//>
      </div>
      ${data?.items.length ? html`<${JobTable} jobs=${data.items} />` : html`<${Empty}>${refusal ?? (data && "There is no such job.")}<//>`}
      <${Pager} after=${after} last=${data?.items.at(-1)?.id} hasMore=${data?.hasMore} go=${(after) => change({ after })} />
    </section>
  `;
}
