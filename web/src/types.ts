// What runrig/_internal/master/page answers. Times are Unix seconds; mem and disk are MiB.

export type Amounts = Record<string, number>;

export interface Paged<Row> {
  total: number;
  offset: number;
  rows: Row[];
}

export interface Pair {
  key: string;
  value: string;
}

export interface Pulse {
  id: string;
  host: string;
  cluster: string | null;
  version: string;
  started_at: number;
  now: number;
  principal: string | null;
  agents: number;
  preemption: "aware" | "on" | "off" | "observe";
  capacity: Amounts;
}

export interface Overview {
  agents: number;
  tasks: number;
  allocated: Amounts;
  offered: Amounts;
  holders: { name: string; allocated: Amounts }[];
  victims: number;
  first_deadline: number | null;
  waiting: number;
  waiting_roles: { name: string; tasks: number; amounts: Amounts; since: number }[];
  lost: number;
  lost_agents: { id: string; host: string }[];
  hoarding: number;
  hoarders: { id: string; name: string; offered: Amounts; since: number | null }[];
}

export interface Line {
  name: string;
  values: number[];
}

export interface History {
  times: number[];
  use: Line[];
  waiting: Line[];
  shares: Line[];
}

export type Account =
  "offered" | "allocated" | "reserved" | "consumed" | "guarantees" | "limits" | "lent" | "borrowed";

export interface Role extends Record<Account, Amounts> {
  name: string;
  weight: number;
  preemptible: boolean;
  waiting: number;
}

export interface TaskRow {
  id: string;
  name: string;
  framework_id: string;
  framework_name: string;
  agent_id: string;
  host: string | null;
  state: string;
  held: Amounts;
  changed_at: number | null;
  message: string;
}

export interface Task extends TaskRow {
  user: string;
  sandbox: string;
  labels: Pair[];
  statuses: { at: number | null; state: string; reason: string | null; message: string }[];
}

export interface Claimed extends TaskRow {
  role: string | null;
  claimant: string | null;
}

export interface Victim extends Claimed {
  reason: string;
  is_drain: boolean;
  started_at: number;
  deadline: number;
}

export interface Kill extends Claimed {
  at: number;
  seconds_run: number;
  ending: boolean;
}

export interface Preemption {
  victims: Paged<Victim>;
  kills: Kill[];
  killed: number;
  work_lost: Amounts;
}

export interface AgentRow {
  id: string;
  host: string;
  state: string;
  /** Why it takes no new job. */
  problem: string | null;
  drain_reason: string | null;
  failed_gpus: string[];
  tasks: number;
  capacity: Amounts;
  allocated: Amounts;
  offered: Amounts;
}

export interface Agents extends Paged<AgentRow> {
  states: Record<string, number>;
  per_cell: number;
  cells: { id: string | null; host: string; state: string; use: number }[];
}

export interface Agent extends AgentRow {
  registered_at: number | null;
  lost_at: number | null;
  drain_deadline: number | null;
  maintenance_at: number | null;
  attributes: Pair[];
  reservations: { role: string; amounts: Amounts }[];
  volumes: { id: string; role: string; size: number; shared: boolean; in_use: boolean }[];
}

export interface FrameworkRow {
  id: string;
  name: string;
  state: string;
  roles: { name: string; suppressed: boolean }[];
  tasks: number;
  failed: number;
  waiting: number;
  allocated: Amounts;
  offered: Amounts;
  offers: number;
  hoarding: boolean;
}

/** An offer, with when it was made; or a filter, with when it ends. */
export interface Placed {
  role: string;
  agent_id: string;
  host: string;
  amounts: Amounts;
  at: number;
}

export interface Request {
  role: string;
  count: number;
  each: Amounts;
  gang: boolean;
  priority: number;
  since: number;
}

export interface Framework extends FrameworkRow {
  user: string;
  principal: string;
  registered_at: number;
  capabilities: string[];
  oldest_offers: Placed[];
  request_count: number;
  requests: Request[];
  filter_count: number;
  longest_filters: Placed[];
}

export interface Explained {
  requests: (Request & { reasons: { text: string; agents: number }[] })[];
}
