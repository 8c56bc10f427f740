// Calls the REST API. The token goes in a header that only this origin's code can set, so no other site can make the browser act.

const PATIENCE_MS = 5000;
const MOST_SKEW_MS = 5000;

/** Where the coordinator is served, which a proxy may have put under a prefix. */
export const root = new URL("..", import.meta.url).pathname;

export class SignedOut extends Error {}
export class Refused extends Error {}
/** The message is empty unless something has answered. */
export class Unreachable extends Error {}

export const token = {
  get: () => localStorage.getItem("token"),
  set: (value) => localStorage.setItem("token", value),
  forget: () => localStorage.removeItem("token"),
};

let skewMs = 0;

/** The time by the coordinator's clock, which its records go by. */
export const now = () => new Date(Date.now() + skewMs);

/** The header has only whole seconds, so the browser's clock stands unless it is far off. */
function noteClock(response) {
  const aheadMs = Date.parse(response.headers.get("Date")) - Date.now();
  skewMs = Math.abs(aheadMs) > MOST_SKEW_MS ? aheadMs : 0;
}

/** Returns a route or a page's address with a query, which leaves out empty values. */
export function withQuery(path, values) {
  const query = new URLSearchParams(Object.entries(values).filter(([, value]) => (value ?? "") !== "")).toString();
  return query ? `${path}?${query}` : path;
}

async function call(route, { method = "GET", bearer = token.get(), patienceMs = PATIENCE_MS } = {}) {
  if (!/^[ -~]+$/.test(bearer ?? "")) throw new SignedOut();
  const options = { method, headers: { Authorization: `Bearer ${bearer}` }, signal: AbortSignal.timeout(patienceMs) };
  let response, text;
  try {
    response = await fetch(`${root}api/v1/${route}`, options);
    text = await response.text();
  } catch {
    throw new Unreachable();
  }
  noteClock(response);
  const body = response.headers.get("Content-Type") === "application/json" && text ? JSON.parse(text) : null;
  if (response.ok && (body || response.status === 204)) return { body, hasMore: response.headers.has("Link") };
  if (!body?.error) throw new Unreachable(`A proxy answers in its place, with status ${response.status}.`);
  if (response.status === 401 || (response.status === 403 && method === "GET")) throw new SignedOut();
  throw new (response.status < 500 ? Refused : Unreachable)(body.error.message);
}

export const api = async (route, options) => (await call(route, options)).body;

/** Returns one page of a list as `items`, and whether the list `hasMore`. */
export async function page(route, query) {
  const { body, hasMore } = await call(withQuery(route, query));
  return { items: body, hasMore };
}

/** Returns a whole list. `keyOf` gives what the API pages by. */
export async function all(route, query, keyOf) {
  const found = [];
  for (let more = true; more; ) {
    const { items, hasMore } = await page(route, { ...query, limit: 1000, after: found.length ? keyOf(found.at(-1)) : null });
    found.push(...items);
    more = hasMore;
  }
  return found;
}
