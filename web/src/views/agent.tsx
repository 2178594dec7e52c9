import { onAgent, onMaster } from "../api";
import { amount, amounts, number, resourceName, sentence } from "../format";
import { useLive } from "../live";
import {
  Badge,
  Callout,
  Card,
  type Fact,
  Facts,
  Heading,
  Loaded,
  LoadedView,
  None,
} from "../parts/layout";
import { type Column, ROWS, type Tab, Table, Tabs } from "../parts/table";
import { TaskTable } from "../parts/tasks";
import { Ago, Countdown } from "../parts/time";
import { link, type Route } from "../route";
import type { Agent, Paged, TaskRow } from "../types";
import { Use } from "./agents";

const LISTS: Tab[] = [
  ["", "Tasks"],
  ["sandboxes", "Sandboxes"],
];

export function AgentView({ parts: [, id = ""], query }: Route) {
  return (
    <LoadedView live={useLive<Agent>(onMaster("agent", { agent: id }))}>
      {(agent) => (
        <>
          <Heading title={agent.host} state={agent.state} trail={[["Agents", link(["agents"])]]} />
          <Condition agent={agent} />
          {agent.problem && (
            <Callout tone="bad" title="Takes no jobs">
              {sentence(agent.problem)}
            </Callout>
          )}
          {agent.failed_gpus.map((failure) => (
            <Callout key={failure} tone="bad" title="A GPU has failed">
              {failure}
            </Callout>
          ))}
          <About agent={agent} />
          {agent.reservations.length > 0 && <Reserved agent={agent} />}
          <Card tools={<Tabs name="list" chosen={query.list} options={LISTS} />}>
            {query.list ? <Sandboxes agent={id} /> : <Tasks agent={id} offset={query.offset} />}
          </Card>
        </>
      )}
    </LoadedView>
  );
}

function Condition({ agent }: { agent: Agent }) {
  const undo = <code>runrig undrain {agent.host}</code>;
  switch (agent.state) {
    case "unreachable":
      return (
        <Callout tone="bad" title="Unreachable">
          The master gave it up <Ago at={agent.lost_at} />. It is taken back if it returns. If it is
          gone for good, use <code>runrig forget {agent.host}</code>.
        </Callout>
      );
    case "disconnected":
      return (
        <Callout tone="bad" title="Disconnected">
          The master is waiting for it to return, and offers none of its resources.
        </Callout>
      );
    case "draining":
      return (
        <Callout tone="warn" title="Draining">
          Nothing starts here.{" "}
          {agent.drain_deadline === null ? (
            "Its tasks run to their end."
          ) : (
            <>
              Its tasks are killed <Countdown to={agent.drain_deadline} />.
            </>
          )}
        </Callout>
      );
    case "drained":
      return (
        <Callout tone="warn" title="Out of use">
          Nothing starts here until {undo}.
        </Callout>
      );
  }
  return null;
}

function About({ agent }: { agent: Agent }) {
  const { registered_at, maintenance_at } = agent;
  return (
    <Card>
      <Facts
        of={Object.keys(agent.capacity).map(
          (name): Fact => [
            `${resourceName(name)} allocated`,
            <Use key={name} agent={agent} resource={name} />,
          ],
        )}
      />
      <Facts
        of={[
          ["Id", agent.id],
          ["Drained because", agent.drain_reason],
          ["Joined", registered_at && <Ago key="joined" at={registered_at} />],
          ["Maintenance", maintenance_at && <Countdown key="maintenance" to={maintenance_at} />],
          ...agent.attributes.map(({ key, value }): Fact => [key, value]),
        ]}
      />
    </Card>
  );
}

function Reserved({ agent }: { agent: Agent }) {
  return (
    <div class="columns">
      <Card title="Reservations">
        <Table
          rows={agent.reservations}
          columns={[
            ["Role", ({ role }) => <a href={link(["roles"], { q: role })}>{role}</a>],
            ["Reserved", (reservation) => amounts(reservation.amounts)],
          ]}
        />
      </Card>
      <Card title="Volumes">
        {agent.volumes.length ? (
          <Table
            rows={agent.volumes}
            columns={[
              ["Volume", (volume) => volume.id + (volume.shared ? " (shared)" : "")],
              ["Role", (volume) => volume.role],
              ["Use", (volume) => (volume.in_use ? "allocated" : "idle")],
              ["Size", (volume) => amount("disk", volume.size), "number"],
            ]}
          />
        ) : (
          <None />
        )}
      </Card>
    </div>
  );
}

function Tasks({ agent, offset }: { agent: string; offset?: string }) {
  const live = useLive<Paged<TaskRow>>(onMaster("agent-tasks", { agent, offset }));
  return <Loaded live={live}>{(tasks) => <TaskTable tasks={tasks} of="Agent" />}</Loaded>;
}

interface Executor {
  id: string;
  directory: string;
}

interface Hosted {
  name: string;
  executors: Executor[];
  completed_executors: Executor[];
}

type Sandbox = Executor & { framework: string; state: string };

/** An agent's sandboxes. It is asked itself, as only it knows those of ended tasks. */
function Sandboxes({ agent }: { agent: string }) {
  const live = useLive<Record<"frameworks" | "completed_frameworks", Hosted[]>>(
    onAgent(agent, "state"),
    15,
  );
  const columns: Column<Sandbox>[] = [
    [
      "Sandbox",
      ({ id, directory }) => (
        <a href={link(["agents", agent, "files"], { path: directory })}>{id}</a>
      ),
    ],
    ["State", (sandbox) => <Badge state={sandbox.state} />],
    ["Framework", (sandbox) => sandbox.framework],
  ];
  return (
    <Loaded live={live}>
      {({ frameworks, completed_frameworks }) => {
        const list = (state: string, pick: (hosted: Hosted) => Executor[]) =>
          [...completed_frameworks, ...frameworks]
            .flatMap((hosted) => pick(hosted).map((e) => ({ ...e, framework: hosted.name, state })))
            .reverse();
        const all = [
          ...list("running", (hosted) => hosted.executors),
          ...list("ended", (hosted) => hosted.completed_executors),
        ];
        const shown = all.slice(0, 4 * ROWS);
        if (!all.length) return <None />;
        return (
          <>
            <Table rows={shown} columns={columns} />
            {all.length > shown.length && (
              <p class="quiet">{number(all.length - shown.length)} older ones are not listed.</p>
            )}
          </>
        );
      }}
    </Loaded>
  );
}
