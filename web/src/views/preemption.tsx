import { onMaster } from "../api";
import { amounts, count, duration, number } from "../format";
import { useLive, useMaster } from "../live";
import { Badge, Callout, Card, Empty, Facts, Heading, Loaded } from "../parts/layout";
import { type Column, Pager, Table } from "../parts/table";
import { AgentLink, TaskLink } from "../parts/tasks";
import { Ago, Countdown, Elapsed } from "../parts/time";
import type { Route } from "../route";
import type { Claimed, Kill, Preemption, Victim } from "../types";

const HIDDEN = "another role";

const task: Column<Claimed> = [
  "Task",
  (row) => (
    <>
      <TaskLink task={row} />
      <small class="quiet">
        {row.framework_name} in {row.role ?? HIDDEN}
      </small>
    </>
  ),
];
const resources: Column<Claimed> = ["Resources", (row) => amounts(row.held)];
const agent: Column<Claimed> = ["Agent", (row) => <AgentLink of={row} />];

const VICTIMS: Column<Victim>[] = [
  task,
  [
    "Deadline",
    (victim) => (
      <span class="badge warn">
        kill <Countdown to={victim.deadline} />
      </span>
    ),
  ],
  ["Claimant", (victim) => (victim.is_drain ? "" : <b>{victim.claimant ?? HIDDEN}</b>)],
  ["Reason", (victim) => victim.reason, "wide"],
  resources,
  agent,
  ["Has run", (victim) => <Elapsed from={victim.started_at} />, "number"],
];

const KILLS: Column<Kill>[] = [
  task,
  ["State", (kill) => <Badge state={kill.ending ? "killing" : "killed"} />],
  ["Claimant", (kill) => <b>{kill.claimant ?? HIDDEN}</b>],
  ["When", (kill) => <Ago at={kill.at} />],
  resources,
  agent,
  ["Work lost", (kill) => duration(kill.seconds_run), "number"],
];

/** A notice that lending is off. It shows nothing while the master lends. */
export function LendingIsOff() {
  const mode = useMaster().preemption;
  if (mode === "aware" || mode === "on") return null;
  return (
    <Callout tone="plain" title="Lending is off">
      Idle guarantees are not lent, and only a drain ends a task
      {mode === "observe" && "; the master only observes which others it would ask for"}. Start the
      master without <code>--preemption={mode}</code> to lend them.
    </Callout>
  );
}

export function PreemptionView({ query }: Route) {
  const live = useLive<Preemption>(onMaster("preemption", { offset: query.offset }), 1);
  return (
    <>
      <Heading title="Preemption" />
      <LendingIsOff />
      <Loaded live={live}>
        {({ victims, kills, killed, work_lost }) => (
          <>
            <Card title="Asked to make room">
              {victims.total ? (
                <Table rows={victims.rows} columns={VICTIMS} />
              ) : (
                <Empty>No task is being asked to make room.</Empty>
              )}
              <Pager {...victims} />
            </Card>
            <Card title="Recent kills">
              {killed ? (
                <Facts
                  of={[
                    ["Killed under this leader", count(killed, "task")],
                    ["CPU time lost", hours(work_lost.cpus, "CPU")],
                    ["GPU time lost", hours(work_lost.gpus, "GPU")],
                  ]}
                />
              ) : (
                <Empty>No task has been killed since this master began to lead.</Empty>
              )}
              {kills.length > 0 && <Table rows={kills} columns={KILLS} />}
            </Card>
          </>
        )}
      </Loaded>
    </>
  );
}

function hours(seconds: number | undefined, unit: string): string | null {
  if (!seconds) return null;
  return seconds < 3600 ? duration(seconds) : `${number(seconds / 3600)} ${unit} hours`;
}
