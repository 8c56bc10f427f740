// Keeps data fresh, and tells the frame around the page when it is not.

import { Refused } from "./api.js";
import { createContext, useContext, useEffect, useState } from "./vendor/htm-preact.js";

const REFRESH_MS = 400;

/** Holds the `session`, and `report(source, error)`, which every request's outcome goes to. */
export const Frame = createContext();

const sleepers = new Set();

/** Has everything be loaded again now, as after an action. */
export const refresh = () => [...sleepers].forEach((wake) => wake());

function pause(milliseconds) {
  return new Promise((resolve) => {
    const wake = () => resolve(sleepers.delete(wake));
    sleepers.add(wake);
    setTimeout(wake, milliseconds);
  });
}

/**
 * Calls `load` again and again, with what it gave last, and returns its newest result or else its refusal.
 * It starts anew when a `dependencies` value changes. What is slow to load is loaded less often.
 */
export function useLive(load, dependencies = [], everyMs = REFRESH_MS) {
  const { report } = useContext(Frame);
  const [result, setResult] = useState({});
  useEffect(() => {
    const source = { isWanted: true };
    (async () => {
      for (let data; source.isWanted; ) {
        const began = performance.now();
        const error = await load(data).then((loaded) => void (data = loaded), (failure) => failure);
        if (!source.isWanted) return;
        if (!error || error instanceof Refused) setResult(error ? { refusal: error.message } : { data });
        report(source, error instanceof Refused ? null : error);
        const busyMs = error ? 0 : Math.min(4 * (performance.now() - began), 2000);
        await pause(Math.max(everyMs, busyMs) * (document.hidden ? 5 : 1));
      }
    })();
    return () => {
      source.isWanted = false;
      report(source, null);
    };
  }, dependencies);
  return result;
}

/** Returns the values in the page's query, and a function that changes some. So a link keeps its filters. */
export function useQuery() {
  const [query, setQuery] = useState(() => Object.fromEntries(new URLSearchParams(location.search)));
  const change = (changes) => {
    const changed = Object.fromEntries(Object.entries({ ...query, ...changes }).filter(([, value]) => value));
    history.replaceState(null, "", `${location.pathname}?${new URLSearchParams(changed)}`.replace(/\?$/, ""));
    setQuery(changed);
  };
  return [query, change];
}

export const useTitle = (title) => useEffect(() => void (document.title = title ?? "Stageward"), [title]);
export const useMayAct = () => useContext(Frame).session.role === "operator";
