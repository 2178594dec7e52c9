// Keeping what is shown up to date. A hidden tab asks for nothing.

import { createContext } from "preact";
import { useContext, useEffect, useRef, useState } from "preact/hooks";
import { Failure, get, NO_ANSWER } from "./api";
import type { Pulse } from "./types";

export interface Live<T> {
  /** The latest that was loaded. It outlasts a failure, unless the thing is gone or forbidden. */
  data?: T;
  failure?: Failure;
}

const USUAL_SECONDS = 2;
const AGENTS_PER_STRETCH = 5000;
let stretch = 1;
const refreshers = new Set<() => void>();

/** Sets how often to ask. The master of a large cluster has more to do, so it is asked less. */
export function paceFor(agents: number): void {
  stretch = 1 + agents / AGENTS_PER_STRETCH;
}

export function refreshAll(): void {
  for (const refresh of refreshers) refresh();
}

document.addEventListener("visibilitychange", refreshAll);

/** Calls `load` again and again, and afresh when `key` changes. */
export function useRepeated<T>(
  key: string | null,
  load: (previous?: T) => Promise<T>,
  seconds = USUAL_SECONDS,
): Live<T> {
  const [live, setLive] = useState<Live<T>>({});
  const latest = useRef({ load, seconds });
  latest.current = { load, seconds };
  useEffect(() => {
    if (key === null) return setLive({});
    let timer = 0;
    let round = 0;
    let data: T | undefined;
    async function refresh() {
      const mine = ++round;
      clearTimeout(timer);
      if (document.hidden && mine > 1) return;
      const outcome = await latest.current.load(data).then(
        (loaded): Live<T> => ({ data: loaded }),
        (error): Live<T> => ({ failure: asFailure(error) }),
      );
      if (mine !== round) return;
      const { failure } = outcome;
      data = outcome.data;
      setLive((old) => (failure && isPassing(failure) ? { ...old, failure } : outcome));
      const pause = failure ? USUAL_SECONDS : latest.current.seconds * stretch;
      timer = setTimeout(refresh, pause * 1000);
    }
    refresh();
    refreshers.add(refresh);
    return () => {
      round++;
      clearTimeout(timer);
      refreshers.delete(refresh);
    };
  }, [key]);
  return live;
}

export function useLive<T>(path: string | null, seconds?: number): Live<T> {
  return useRepeated(path, () => get<T>(path ?? ""), seconds);
}

export function asFailure(error: unknown): Failure {
  return error instanceof Failure ? error : new Failure(NO_ANSWER, "The answer was cut short");
}

const isPassing = (failure: Failure) => ![400, 401, 403, 404].includes(failure.status);

/** The master's summary, and by how many seconds its clock is ahead of the browser's. */
export type Master = Pulse & { skew: number };

export const MasterContext = createContext<Master | null>(null);

export function useMaster(): Master {
  const master = useContext(MasterContext);
  if (!master) throw new Error("A view was drawn before the master had answered");
  return master;
}

/** The master's time, which redraws the caller every second. */
export function useNow(): number {
  const [, setTick] = useState(0);
  useEffect(() => {
    const timer = setInterval(() => setTick((tick) => tick + 1), 1000);
    return () => clearInterval(timer);
  }, []);
  return Date.now() / 1000 + useMaster().skew;
}
