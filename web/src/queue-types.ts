// The job queue's answers. `make reference` generates this from jobs/api.py.

export type State =
  | "cancelled"
  | "failed"
  | "running"
  | "skipped"
  | "succeeded"
  | "waiting";

export type JobKind =
  | "array"
  | "gang"
  | "service"
  | "single";

export type Hold =
  | "operator"
  | "owner";

export type StateFilter =
  | "cancelled"
  | "failed"
  | "held"
  | "running"
  | "skipped"
  | "succeeded"
  | "waiting";

export type AttemptOutcome =
  | "cancelled"
  | "drained"
  | "error"
  | "exited"
  | "gang_ended"
  | "idle_gpus"
  | "lost"
  | "machine_fault"
  | "no_inputs"
  | "out_of_disk"
  | "out_of_memory"
  | "preempted"
  | "requeued"
  | "signalled"
  | "succeeded"
  | "time_limit"
  | "unhealthy";

export interface Use {
  cpus: number | null;
  mem_mb: number | null;
  gpu_utilization: number | null;
  gpu_mem_mb: number | null;
  cpu_seconds: number | null;
}

export interface IdleGpus {
  tasks: number;
  since: number;
  ends_at: number | null;
}

export interface SetAside {
  agent_id: string;
  host: string;
  failures: number;
  cause: string;
  until: number;
}

export interface Job {
  time_seconds: number | null;
  retries: number;
  priority: number;
  notify: string[];
  parallel: number | null;
  until_rank: number | null;
  check_grace_seconds: number | null;
  image: string | null;
  output: string | null;
  error: string | null;
  results: string | null;
  no_requeue: boolean;
  id: string;
  name: string;
  user: string;
  role: string;
  state: State;
  kind: JobKind;
  command: string[];
  tasks: number;
  counts: Record<State, number>;
  exit_code: number | null;
  cause: string | null;
  submitted_at: number;
  started_at: number | null;
  ended_at: number | null;
  hold: Hold | null;
  held_tasks: number;
  begin_at: number | null;
  cpus: number;
  mem_mb: number;
  gpus: number;
  gpu_models: string[];
  gpu_mem_mb: number | null;
  resources: Record<string, number>;
  sent: boolean;
  cwd: string | null;
  env: string[];
  after: string[];
  after_any: string[];
  after_fail: string[];
  after_each: string[];
  results_of: string[];
  peak_memory_mb: number | null;
  use: Use | null;
  idle_gpus: IdleGpus | null;
  key: string;
  kept_mb: number;
  expires_at: number | null;
  killed_processes: number;
  set_aside: SetAside[];
  image_digest: string | null;
  image_cached_on: string | null;
  estimated_start: number | null;
  outline: boolean;
}

export interface Jobs {
  jobs: Job[];
  total: number;
  rest: string[];
}

export interface Attempt {
  number: number;
  task_id: string;
  agent_id: string;
  host: string;
  sandbox: string;
  container_id: string | null;
  launched_at: number;
  started_at: number | null;
  ended_at: number | null;
  time_seconds: number | null;
  outcome: AttemptOutcome | null;
  exit_code: number | null;
  cause: string | null;
  peak_memory_mb: number | null;
  use: Use | null;
  idle_gpus: IdleGpus | null;
  ports: Record<string, number>;
  healthy: boolean | null;
  killed_processes: number;
  log_bytes: number | null;
  result_files: number | null;
  stdout_path: string | null;
  stderr_path: string | null;
  results_path: string | null;
}

export interface Task {
  index: number;
  state: State;
  hold: Hold | null;
  item: string | null;
  parameters: Record<string, string>;
  exit_code: number | null;
  cause: string | null;
  peak_memory_mb: number | null;
  attempts: Attempt[];
  attempt: number | null;
  record_missing: boolean;
}

export interface Tasks {
  job: Job;
  index: number | null;
  tasks: Task[];
  total: number;
}

export interface GlanceCell {
  first: number;
  last: number;
  counts: Record<State, number>;
}

export interface Glance {
  cells: GlanceCell[];
}

export interface Why {
  job: Job;
  text: string;
}
