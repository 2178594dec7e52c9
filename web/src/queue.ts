// Asking the job queue, and reading its answers. Their types are in queue-types.ts.

import type { Job, State, Task } from "./queue-types";
import { type Query, withQuery } from "./route";

export const STATES = [
  "failed",
  "running",
  "waiting",
  "succeeded",
  "cancelled",
  "skipped",
] as const satisfies State[];

export type Counts = Partial<Record<State, number>>;

export const onQueue = (path: string, query?: Query) => withQuery(`jobs${path}`, query);

export const countingAttempt = (task: Task) =>
  task.attempts.find(({ number }) => number === task.attempt) ?? task.attempts.at(-1);

/** The word for a job's state, as `runrig status` has it. */
export const shownState = (job: Job) => (job.hold && job.state === "waiting" ? "held" : job.state);

export const hasEnded = (state: State) => state !== "waiting" && state !== "running";
