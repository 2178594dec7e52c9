import { post } from "../api";
import { amounts, count, duration, number, sentence, shellWords } from "../format";
import { useLive } from "../live";
import { Action } from "../parts/action";
import { Legend } from "../parts/bars";
import { PeakMemory, tally, Why } from "../parts/jobs";
import { Badge, Callout, Card, Empty, Facts, Heading, LoadedView } from "../parts/layout";
import { Output } from "../parts/log";
import { type Column, Pager, ROWS, StateTabs, Table } from "../parts/table";
import { AgentLink } from "../parts/tasks";
import { Ago, Elapsed } from "../parts/time";
import { countingAttempt, hasEnded, onQueue, STATES, shownState } from "../queue";
import type { Attempt, Glance, Job, State, Task, Tasks } from "../queue-types";
import { here, link, type Route } from "../route";

const CELLS = 500;
const RETRIED: State[] = ["failed", "cancelled", "skipped"];

export function JobView({ parts: [, id], query }: Route) {
  const { state } = query;
  const offset = Number(query.offset) || 0;
  const live = useLive<Tasks>(onQueue("/tasks", { job: id, state, offset, limit: ROWS }));
  return (
    <LoadedView live={live}>
      {({ job, tasks, total }) => {
        const [first] = tasks;
        const present = STATES.filter((each) => job.counts[each] || each === state);
        return (
          <>
            <Heading title={job.name} state={shownState(job)} trail={[["Jobs", link(["jobs"])]]}>
              {!job.outline && RETRIED.some((each) => job.counts[each]) && <Retry what={job.id} />}
              {!job.outline && !hasEnded(job.state) && <Cancel what={job.id} noun="job" />}
            </Heading>
            {job.outline ? <Outline job={job} /> : <Verdict job={job} />}
            {job.set_aside.map(({ agent_id, host, cause }) => (
              <Callout key={agent_id} tone="warn" title={`${host} is set aside for this job`}>
                It fails what other agents run: {cause}
              </Callout>
            ))}
            {job.tasks > 1 && <Picture job={job} />}
            {first && !job.outline && (job.tasks === 1 || first.state === "failed") && (
              <AttemptOutput task={first} isAlone={job.tasks === 1} query={query} />
            )}
            <About job={job} />
            {job.tasks === 1 && first ? (
              <Attempts job={job} task={first} />
            ) : (
              <Card title="Tasks" tools={<StateTabs states={present} chosen={state} />}>
                <Table rows={tasks} columns={taskColumns(job)} />
                <Pager total={total} offset={offset} />
              </Card>
            )}
          </>
        );
      }}
    </LoadedView>
  );
}

export function JobTaskView({ parts: [, id, index], query }: Route) {
  const name = `${id}.${index}`;
  return (
    <LoadedView live={useLive<Tasks>(onQueue("/tasks", { job: name }))}>
      {({ job, tasks: [task] }) =>
        task && (
          <>
            <Heading
              title={`Task ${task.index}${task.item ? `: ${task.item}` : ""}`}
              state={task.state}
              trail={[
                ["Jobs", link(["jobs"])],
                [job.name, link(["jobs", job.id])],
              ]}
            >
              {!job.outline && RETRIED.includes(task.state) && <Retry what={name} />}
              {!job.outline && !hasEnded(task.state) && <Cancel what={name} noun="task" />}
            </Heading>
            {task.state === "waiting" && <WhyItWaits job={job} />}
            {task.state === "failed" && !job.outline && (
              <Callout tone="bad" title="It failed">
                {sentence(task.cause)}
              </Callout>
            )}
            {job.outline ? (
              <NotYours job={job} />
            ) : (
              <AttemptOutput task={task} isAlone query={query} />
            )}
            <Attempts job={job} task={task} />
          </>
        )
      }
    </LoadedView>
  );
}

const Cancel = ({ what, noun }: { what: string; noun: string }) => (
  <Action
    text="Cancel"
    question={`Cancel this ${noun}?`}
    run={() => post(onQueue("/cancel"), { jobs: [what] })}
  />
);

const Retry = ({ what }: { what: string }) => (
  <Action text="Retry" run={() => post(onQueue("/retry"), { job: what })} />
);

const WhyItWaits = ({ job }: { job: Job }) => (
  <Callout tone="warn" title="Why it waits">
    <Why job={job} />
  </Callout>
);

const NotYours = ({ job }: { job: Job }) => (
  <Callout tone="plain" title={`This job belongs to ${job.user}`}>
    Only they and the operators see its command, its output and why it ended.
  </Callout>
);

const Outline = ({ job }: { job: Job }) => (
  <>
    <NotYours job={job} />
    {job.counts.waiting > 0 && <WhyItWaits job={job} />}
  </>
);

function Verdict({ job }: { job: Job }) {
  const { failed, waiting } = job.counts;
  const some = `${number(failed)} of ${count(job.tasks, "task")} failed`;
  return (
    <>
      {failed > 0 && (
        <Callout tone="bad" title={job.tasks > 1 ? some : "It failed"}>
          {sentence(job.cause)}
        </Callout>
      )}
      {job.state === "skipped" && (
        <Callout tone="plain" title="It was skipped">
          {sentence(job.cause)}
        </Callout>
      )}
      {waiting > 0 && <WhyItWaits job={job} />}
    </>
  );
}

/** A map of a job's tasks. A cell of several has the colour of the one that matters most. */
function Picture({ job }: { job: Job }) {
  const { data } = useLive<Glance>(onQueue("/glance", { job: job.id, cells: CELLS }));
  const cells = data?.cells ?? [];
  return (
    <Card title="At a glance">
      <div class={`map ${cells.length <= 60 ? "roomy" : ""}`} aria-hidden="true">
        {cells.map(({ first, last, counts }) => {
          const state = STATES.find((state) => counts[state]);
          const isOne = first === last;
          return (
            // biome-ignore lint/a11y/useAnchorContent: the table has the same links, with text.
            <a
              key={first}
              class={state}
              tabIndex={-1}
              title={isOne ? `${first}: ${state}` : `${first}–${last}: ${tally(counts)}`}
              href={isOne ? link(["jobs", job.id, first]) : here({ state, offset: null })}
            />
          );
        })}
      </div>
      <Legend
        of={STATES.filter((state) => job.counts[state]).map((state) => [
          state,
          `${number(job.counts[state])} ${state}`,
        ])}
      />
    </Card>
  );
}

function About({ job }: { job: Job }) {
  const earlier = [job.after, job.after_any, job.after_fail, job.after_each, job.results_of];
  const after = [...new Set(earlier.flat())].map((id) => (
    <a key={id} href={link(["jobs", id.replace(/\..*/, "")])}>{`#${id} `}</a>
  ));
  const needs = { cpus: job.cpus, mem: job.mem_mb, gpus: job.gpus, ...job.resources };
  const peak = job.peak_memory_mb;
  return (
    <Card>
      {!job.outline && <code class="command">{shellWords(job.command)}</code>}
      <Facts
        of={[
          ["Id", job.id],
          ["User", job.user],
          ["Role", job.role],
          ["Each task asks for", amounts(needs)],
          ["GPU model", job.gpu_models.join(" or ") || null],
          ["GPU memory", job.gpu_mem_mb && `at least ${amounts({ mem: job.gpu_mem_mb })}`],
          ["Peak memory", peak !== null && <PeakMemory key="peak" peak={peak} job={job} />],
          ["Submitted", <Ago key="submitted" at={job.submitted_at} />],
          ["Ran", job.started_at && <Elapsed key="ran" from={job.started_at} to={job.ended_at} />],
          ["Time limit", job.time_seconds && duration(job.time_seconds)],
          ["Retries", job.retries || null],
          ["Priority", job.priority || null],
          ["Image", job.image],
          ["Digest", job.image_digest],
          ["After", after.length > 0 && after],
        ]}
      />
    </Card>
  );
}

function taskColumns(job: Job): Column<Task>[] {
  const ofAttempt = (task: Task, cell: Column<Attempt>[1]) => {
    const attempt = countingAttempt(task);
    return attempt ? cell(attempt) : "";
  };
  return [
    [
      "Task",
      ({ index, item }) => (
        <a href={link(["jobs", job.id, index])}>{item ? `${index}: ${item}` : `Task ${index}`}</a>
      ),
    ],
    ["State", (task) => <Badge state={task.state} />],
    ["Cause", (task) => sentence(task.cause) || null, "wide"],
    ["Peak memory", (task) => <PeakMemory peak={task.peak_memory_mb} job={job} />],
    ["Agent", (task) => ofAttempt(task, (attempt) => <AgentLink of={attempt} />)],
    ["Attempts", (task) => task.attempts.at(-1)?.number ?? "", "number"],
    [
      "Ran",
      (task) => ofAttempt(task, (each) => <Elapsed from={each.started_at} to={each.ended_at} />),
      "number",
    ],
  ];
}

function Attempts({ job, task }: { job: Job; task: Task }) {
  const columns: Column<Attempt>[] = [
    ["Attempt", ({ number }) => <a href={here({ attempt: number, at: null })}>Attempt {number}</a>],
    [
      "Outcome",
      (attempt) => <Badge state={attempt.outcome ?? (attempt.ended_at ? "ended" : "running")} />,
    ],
    ["Cause", (attempt) => sentence(attempt.cause) || null, "wide"],
    ["Peak memory", (attempt) => <PeakMemory peak={attempt.peak_memory_mb} job={job} />],
    ["Agent", (attempt) => <AgentLink of={attempt} />],
    ["Started", (attempt) => <Ago at={attempt.started_at} />],
    ["Ran", (attempt) => <Elapsed from={attempt.started_at} to={attempt.ended_at} />, "number"],
  ];
  return (
    <Card title="Attempts">
      {task.attempts.length ? (
        <Table rows={task.attempts.toReversed()} columns={columns} />
      ) : (
        <Empty>It has not started.</Empty>
      )}
    </Card>
  );
}

interface AttemptOutputProps {
  task: Task;
  isAlone: boolean;
  query: Route["query"];
}

function AttemptOutput({ task, isAlone, query }: AttemptOutputProps) {
  const chosen = task.attempts.find(({ number }) => String(number) === query.attempt);
  const attempt = chosen ?? countingAttempt(task);
  if (!attempt || (attempt.started_at === null && attempt.ended_at === null)) return null;
  const whose = [
    !isAlone && `task ${task.index}`,
    task.attempts.length > 1 && `attempt ${attempt.number}`,
  ].filter(Boolean);
  return (
    <Output
      key={attempt.sandbox}
      title={whose.length ? `Output of ${whose.join(", ")}` : "Output"}
      agent={attempt.agent_id}
      sandbox={attempt.sandbox}
      hasFailed={attempt.outcome !== null && attempt.outcome !== "succeeded"}
      isEmpty={attempt.log_bytes === 0}
      mayGo={attempt.ended_at === null}
      hasFiles={attempt.log_bytes !== 0 || Boolean(attempt.result_files)}
      elsewhere={{ stdout: attempt.stdout_path, stderr: attempt.stderr_path }}
      query={query}
    />
  );
}
