import { amounts } from "../format";
import { link } from "../route";
import type { Paged, TaskRow } from "../types";
import { Badge, None } from "./layout";
import { type Column, Pager, Table } from "./table";
import { Ago } from "./time";

export const TaskLink = ({ task }: { task: TaskRow }) => (
  <a href={jobAddress(task) ?? link(["frameworks", task.framework_id, "tasks", task.id])}>
    {task.name || task.id}
  </a>
);

/** Returns the address of a job's task, whose id is JOB.INDEX.ATTEMPT. */
function jobAddress(task: TaskRow): string | undefined {
  const [job, index, attempt] = task.id.split(".");
  const isQueued = task.framework_name === "runrig-jobs" && job && index;
  return isQueued ? link(["jobs", job, index], { attempt }) : undefined;
}

export const AgentLink = ({ of }: { of: { agent_id: string; host: string | null } }) => (
  <a href={link(["agents", of.agent_id])}>{of.host ?? of.agent_id}</a>
);

const COLUMNS: Column<TaskRow>[] = [
  ["Task", (task) => <TaskLink task={task} />],
  ["State", (task) => <Badge state={task.state} />],
  ["Resources", (task) => amounts(task.held)],
  ["Agent", (task) => <AgentLink of={task} />],
  [
    "Framework",
    (task) => (
      <a href={link(["frameworks", task.framework_id])}>
        {task.framework_name || task.framework_id}
      </a>
    ),
  ],
  ["Changed", (task) => <Ago at={task.changed_at} />],
  ["Message", (task) => task.message || null, "wide"],
];

export function TaskTable({ tasks, of }: { tasks: Paged<TaskRow>; of: "Agent" | "Framework" }) {
  if (!tasks.total) return <None />;
  return (
    <>
      <Table rows={tasks.rows} columns={COLUMNS.filter(([title]) => title !== of)} />
      <Pager {...tasks} />
    </>
  );
}
