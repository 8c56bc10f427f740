// All jobs, to search and to page through.

import { page } from "../api.js";
import { useLive, useTitle } from "../live.js";
import { Empty, Field } from "../parts/basics.js";
import { Pager } from "../parts/pager.js";
import { JobTable } from "../parts/tables.js";
import { useQuery } from "../query.js";
import { html } from "../vendor/htm-preact.js";

export function JobsPage() {
  const { query, filter, turn } = useQuery();
  const { search = "", after } = query;
  const { data, refusal } = useLive(() => page("jobs", { search, after, incidents: false, limit: 25 }), [search, after]);
  useTitle("Jobs");
  return html`
    <h1>Jobs</h1>
    <section class="card">
      <div class="row filters">
        <${Field} label="Search by name, id and state">
          <input type="search" value=${search} onInput=${(event) => filter({ search: event.target.value })} />
        <//>
      </div>
      ${data?.items.length ? html`<${JobTable} jobs=${data.items} />` : html`<${Empty}>${refusal ?? (data && "There is no such job.")}<//>`}
      <${Pager} query=${query} turn=${turn} last=${data?.items.at(-1)?.id} hasMore=${data?.hasMore} />
    </section>
  `;
}
