import { onMaster } from "../api";
import { amounts, sentence, words } from "../format";
import { useLive } from "../live";
import {
  Badge,
  Callout,
  Card,
  type Fact,
  Facts,
  Heading,
  LoadedView,
  toneOf,
} from "../parts/layout";
import { Output } from "../parts/log";
import { type Column, Table } from "../parts/table";
import { AgentLink } from "../parts/tasks";
import { Ago } from "../parts/time";
import { link, type Route } from "../route";
import type { Task } from "../types";

const STATUSES: Column<Task["statuses"][number]>[] = [
  ["State", (status) => <Badge state={status.state} />],
  ["When", (status) => <Ago at={status.at} />],
  ["Reason", (status) => (status.reason ? words(status.reason) : null)],
  ["Message", (status) => status.message || null, "wide"],
];

export function TaskView({ parts: [, framework, , id], query }: Route) {
  return (
    <LoadedView live={useLive<Task>(onMaster("task", { framework, task: id }))}>
      {(task) => {
        const hasFailed = toneOf(task.state) === "bad";
        return (
          <>
            <Heading
              title={task.name || task.id}
              state={task.state}
              trail={[
                ["Frameworks", link(["frameworks"])],
                [task.framework_name || task.framework_id, link(["frameworks", task.framework_id])],
              ]}
            />
            {hasFailed && (
              <Callout tone="bad" title={sentence(words(task.state))}>
                {task.message}
              </Callout>
            )}
            {task.state !== "TASK_STAGING" && (
              <Output
                title="Output"
                agent={task.agent_id}
                sandbox={task.sandbox}
                hasFailed={hasFailed}
                query={query}
              />
            )}
            <Card>
              <Facts
                of={[
                  ["Id", task.id],
                  ["Agent", <AgentLink key="agent" of={task} />],
                  ["User", task.user],
                  ["Resources", amounts(task.held)],
                  ...task.labels.map(({ key, value }): Fact => [key, value || "–"]),
                ]}
              />
            </Card>
            {task.statuses.length > 0 && (
              <Card title="Statuses">
                <Table rows={task.statuses.toReversed()} columns={STATUSES} />
              </Card>
            )}
          </>
        );
      }}
    </LoadedView>
  );
}
