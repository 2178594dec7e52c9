import type { ComponentChildren } from "preact";
import { onMaster } from "../api";
import { amount, amounts, count, number, percent, resourceName, sentence } from "../format";
import { useLive, useMaster } from "../live";
import { Bar, Legend, type Segment } from "../parts/bars";
import { Chart, Spans, useHistory } from "../parts/chart";
import { JobLink, Why } from "../parts/jobs";
import { Card, Empty, Heading, Loaded, type Tone } from "../parts/layout";
import { Countdown, Elapsed } from "../parts/time";
import { onQueue } from "../queue";
import type { Job, Jobs } from "../queue-types";
import { link, type Route } from "../route";
import type { Overview } from "../types";
import { NoAgents } from "./agents";
import { NoJobs } from "./jobs";

const JOBS_LISTED = 3;
const DAY = 86400;

export function OverviewView({ query }: Route) {
  const live = useLive<Overview>(onMaster("overview"));
  const history = useHistory(query.span);
  const active = useLive<Jobs>(onQueue("", { state: "waiting,running" }), 4).data?.jobs ?? [];
  const failed = useLive<Jobs>(onQueue("", { state: "failed", limit: JOBS_LISTED, outlines: 0 }), 4)
    .data?.jobs;
  const { now } = useMaster();
  const failing = [...active, ...(failed ?? [])].filter(
    (job) => !job.outline && job.counts.failed && (job.ended_at ?? now) > now - DAY,
  );
  return (
    <>
      <Heading title="Overview" />
      <Loaded live={live}>
        {(cluster) => (
          <>
            {!cluster.agents && !cluster.lost && <NoAgents />}
            <Figures cluster={cluster} />
            <div class="columns">
              <Attention cluster={cluster} failing={failing} />
              <Holders cluster={cluster} />
              <Waiting cluster={cluster} active={active} />
              <Card title="Allocated over time" tools={<Spans span={query.span} />}>
                <Loaded live={history}>
                  {({ times, use, waiting }) => (
                    <>
                      {use.length ? (
                        <Chart
                          times={times}
                          lines={use.map((line) => ({ ...line, name: resourceName(line.name) }))}
                          unit="share"
                        />
                      ) : (
                        <Empty>The chart begins once an agent has joined.</Empty>
                      )}
                      {waiting[0]?.values.some(Boolean) && (
                        <Chart
                          times={times}
                          lines={waiting.map((line) => ({ ...line, name: "Waiting tasks" }))}
                          unit="count"
                        />
                      )}
                    </>
                  )}
                </Loaded>
              </Card>
            </div>
          </>
        )}
      </Loaded>
    </>
  );
}

function Figures({ cluster }: { cluster: Overview }) {
  const figures: [string, number, string][] = [
    ["Agents", cluster.agents, "agents"],
    ["Tasks running", cluster.tasks, "frameworks"],
    ["Tasks waiting", cluster.waiting, "jobs"],
    ["Asked to make room", cluster.victims, "preemption"],
  ];
  return (
    <div class="figures">
      {figures.map(([name, value, view]) => (
        <a key={name} class="card" href={link([view])}>
          <span>{name}</span> <b>{number(value)}</b>
        </a>
      ))}
    </div>
  );
}

function Item(props: { tone: Tone; title: ComponentChildren; children: ComponentChildren }) {
  return (
    <li class={props.tone}>
      <div>{props.title}</div>
      <div class="quiet">{props.children}</div>
    </li>
  );
}

function Attention({ cluster, failing }: { cluster: Overview; failing: Job[] }) {
  const { lost, lost_agents, hoarding, hoarders, victims, first_deadline } = cluster;
  const isObserving = useMaster().preemption === "observe";
  return (
    <Card title="Needs attention">
      {!(lost || hoarding || victims || failing.length) && <Empty>Nothing does.</Empty>}
      <ul class="items">
        {lost > 0 && (
          <Item tone="bad" title={<a href={link(["agents"])}>{count(lost, "agent")} lost</a>}>
            {lost_agents.map((agent) => agent.host).join(", ")}
            {lost > lost_agents.length && ` and ${number(lost - lost_agents.length)} more`}
          </Item>
        )}
        {failing.slice(0, 2 * JOBS_LISTED).map((job) => (
          <Item key={job.id} tone="bad" title={<JobLink job={job} />}>
            {job.tasks > 1 && `${number(job.counts.failed)} of ${number(job.tasks)} tasks failed. `}
            {sentence(job.cause)}
          </Item>
        ))}
        {first_deadline !== null && (
          <Item
            tone="warn"
            title={
              <a href={link(["preemption"])}>
                {count(victims, "task")} {isObserving ? "would be" : "about to be"} preempted
              </a>
            }
          >
            The first grace period ends <Countdown to={first_deadline} />
          </Item>
        )}
        {hoarders.map(({ id, name, offered, since }) => (
          <Item
            key={id}
            tone="warn"
            title={<a href={link(["frameworks", id])}>{name || id} is hoarding offers</a>}
          >
            {since === null ? (
              "Its last offer was taken back unanswered"
            ) : (
              <>
                {amounts(offered)} unanswered for <Elapsed from={since} />
              </>
            )}
          </Item>
        ))}
      </ul>
      {hoarding > hoarders.length && (
        <p class="quiet">{number(hoarding - hoarders.length)} more are hoarding offers.</p>
      )}
    </Card>
  );
}

function Holders({ cluster }: { cluster: Overview }) {
  const { capacity } = useMaster();
  const holders = cluster.holders.toSorted((one, other) => one.name.localeCompare(other.name));
  const named = (name: string) => holders.reduce((sum, h) => sum + (h.allocated[name] ?? 0), 0);
  const others = (name: string) => Math.max(0, (cluster.allocated[name] ?? 0) - named(name) - 1e-4);
  const legend = holders.map((holder, index): [string, string] => [`series-${index}`, holder.name]);
  if (Object.keys(capacity).some(others)) legend.push(["skipped", "other roles"]);
  if (Object.keys(cluster.offered).length) legend.push(["offered", "offered"]);
  return (
    <Card title="Who holds the cluster" tools={<a href={link(["roles"])}>All roles</a>}>
      {!cluster.agents && <Empty>There is nothing to hold yet.</Empty>}
      {Object.entries(capacity).map(([name, whole]) => {
        const allocated = cluster.allocated[name] ?? 0;
        const segments = holders.map(({ name: role, allocated }, index): Segment => {
          const held = allocated[name] ?? 0;
          return [`series-${index}`, held, `${role}: ${amount(name, held)}`];
        });
        segments.push(["skipped", others(name)], ["offered", cluster.offered[name] ?? 0]);
        return (
          <div key={name} class="holding">
            <span>
              {resourceName(name)} <b>{percent(allocated / whole)}</b>
            </span>
            <span class="quiet">
              {amount(name, allocated)} of {amount(name, whole)} allocated
            </span>
            <Bar whole={whole} segments={segments} />
          </div>
        );
      })}
      <Legend of={legend} />
    </Card>
  );
}

function Waiting({ cluster, active }: { cluster: Overview; active: Job[] }) {
  const jobs = active.filter((job) => job.counts.waiting).slice(0, JOBS_LISTED);
  const isIdle = !cluster.tasks && !active.length;
  return (
    <Card title="Waiting work" tools={<a href={link(["jobs"])}>All jobs</a>}>
      {!jobs.length &&
        !cluster.waiting_roles.length &&
        (isIdle ? <NoJobs /> : <Empty>Nothing is waiting.</Empty>)}
      <ul class="items">
        {jobs.map((job) => (
          <Item key={job.id} tone="warn" title={<JobLink job={job} />}>
            <Why job={job} />
          </Item>
        ))}
        {cluster.waiting_roles.map((role) => (
          <Item
            key={role.name}
            tone="plain"
            title={<a href={link(["roles"], { q: role.name })}>Role {role.name}</a>}
          >
            {count(role.tasks, "task")} ({amounts(role.amounts)} in all), for up to{" "}
            <Elapsed from={role.since} />
          </Item>
        ))}
      </ul>
    </Card>
  );
}
