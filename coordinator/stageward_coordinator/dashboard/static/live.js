// Keeps data fresh, and tells the frame around the page when it is not.

import { Refused } from "./api.js";
import { createContext, useContext, useEffect, useState } from "./vendor/htm-preact.js";

const REFRESH_MS = 400;

/** Holds the `session`, whether the page `isStale`, and `report(source, error)`, which every request's outcome goes to. */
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
    let data;
    async function loadOnce() {
      try {
        data = await load(data);
        return { loaded: { data } };
      } catch (error) {
        return error instanceof Refused ? { loaded: { refusal: error.message } } : { error };
      }
    }
    async function keepLoading() {
      while (source.isWanted) {
        const began = performance.now();
        const { loaded, error } = await loadOnce();
        if (!source.isWanted) return;
        if (loaded) setResult(loaded);
        if (loaded && source.hasFailed) refresh(); // An outage is over for the others too.
        source.hasFailed = !loaded;
        report(source, error);
        const busyMs = loaded ? Math.min(4 * (performance.now() - began), 2000) : 0;
        await pause(Math.max(everyMs, busyMs) * (document.hidden ? 5 : 1));
      }
    }
    keepLoading();
    return () => {
      source.isWanted = false;
      report(source, null);
    };
  }, dependencies);
  return result;
}

export const useTitle = (title) => useEffect(() => void (document.title = title ?? "Stageward"), [title]);
export const useMayAct = () => useContext(Frame).session.role === "operator";
