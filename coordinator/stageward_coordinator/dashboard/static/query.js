// A page's filters and its place in a list. They are in its address, so that links and the Back button keep them.

import { withQuery } from "./api.js";
import { useEffect, useState } from "./vendor/htm-preact.js";

const read = () => Object.fromEntries(new URLSearchParams(location.search));

/**
 * Returns the `query`, and two ways to change some of its values.
 * `filter` goes back to the start of the list, and `turn` goes to another page of it, as a link would.
 */
export function useQuery() {
  const [query, setQuery] = useState(read);
  useEffect(() => {
    const reread = () => setQuery(read());
    addEventListener("popstate", reread);
    return () => removeEventListener("popstate", reread);
  }, []);

  const addressWith = (changes) => withQuery(location.pathname, { ...read(), ...changes });
  function filter(changes) {
    history.replaceState(null, "", addressWith({ ...changes, after: "", via: "" }));
    setQuery(read());
  }
  function turn(changes) {
    history.pushState(null, "", addressWith(changes));
    setQuery(read());
    scrollTo(0, 0);
  }
  return { query, filter, turn };
}
