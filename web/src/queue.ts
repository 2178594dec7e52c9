// The parts of the job queue's answers that the page reads. runrig/_internal/jobs/api.py has them all.

import { type Query, withQuery } from "./route";

export const STATES = [
  "failed",
  "running",
  "waiting",
  "succeeded",
  "cancelled",
  "skipped",
] as const;

export type State = (typeof STATES)[number];
export type Counts = Partial<Record<State, number>>;

export interface Job {
  id: string;
  name: string;
  user: string;
  role: string;
  state: State;
  command: string[];
  tasks: number;
  counts: Record<State, number>;
  cause: string | null;
  submitted_at: number;
  started_at: number | null;
  ended_at: number | null;
  cpus: number;
  mem_mb: number;
  gpus: number;
  priority: number;
  time_seconds: number | null;
  retries: number;
  image: string | null;
  image_digest: string | null;
  set_aside: { agent_id: string; host: string; cause: string }[];
  after: string[];
  after_any: string[];
  peak_memory_mb: number | null;
}

export interface Attempt {
  number: number;
  agent_id: string;
  host: string;
  sandbox: string;
  started_at: number | null;
  ended_at: number | null;
  outcome: string | null;
  cause: string | null;
  peak_memory_mb: number | null;
  log_bytes: number | null;
  result_files: number | null;
  stdout_path: string | null;
  stderr_path: string | null;
}

export interface JobTask {
  index: number;
  state: State;
  item: string | null;
  cause: string | null;
  peak_memory_mb: number | null;
  attempts: Attempt[];
  /** The number of the one whose output counts. */
  attempt: number | null;
}

export interface Jobs {
  jobs: Job[];
  total: number;
}

export interface JobTasks {
  job: Job;
  tasks: JobTask[];
  total: number;
}

export interface Glance {
  cells: { first: number; last: number; counts: Counts }[];
}

export const onQueue = (path: string, query?: Query) => withQuery(`jobs${path}`, query);

export const countingAttempt = (task: JobTask) =>
  task.attempts.find(({ number }) => number === task.attempt) ?? task.attempts.at(-1);

export const hasEnded = (state: State) => state !== "waiting" && state !== "running";
