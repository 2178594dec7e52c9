import { sentence } from "../format";
import { useLive } from "../live";
import { JobLink, Progress } from "../parts/jobs";
import { Badge, Card, Empty, Heading, Loaded } from "../parts/layout";
import { type Column, Pager, ROWS, StateTabs, Table } from "../parts/table";
import { Ago, Elapsed } from "../parts/time";
import { onQueue, shownState } from "../queue";
import type { Job, Jobs } from "../queue-types";
import { here, link, type Route } from "../route";

const FILTERS = ["waiting", "running", "failed", "succeeded"];

const COLUMNS: Column<Job>[] = [
  ["Job", (job) => <JobLink job={job} />],
  ["State", (job) => <Badge state={shownState(job)} />],
  ["Tasks", (job) => <Progress job={job} />, "wide"],
  ["Cause", (job) => <Cause job={job} />, "wide"],
  ["User", (job) => <a href={here({ owner: job.user, offset: null })}>{job.user}</a>],
  ["Role", (job) => <a href={here({ role: job.role, offset: null })}>{job.role}</a>],
  ["Submitted", (job) => <Ago at={job.submitted_at} />],
  ["Ran", (job) => <Elapsed from={job.started_at} to={job.ended_at} />, "number"],
];

export const NoJobs = () => (
  <Empty command="runrig submit --array 1-10 -- echo hello {index}">
    Nothing is running or waiting. To submit a job:
  </Empty>
);

export function JobsView({ query }: Route) {
  const { state, owner, role } = query;
  const offset = Number(query.offset) || 0;
  const live = useLive<Jobs>(onQueue("", { state, owner, role, offset, limit: ROWS }));
  const whose = [owner && `of ${owner}`, role && `in ${role}`].filter(Boolean).join(" ");
  return (
    <>
      <Heading
        title={whose ? `Jobs ${whose}` : "Jobs"}
        trail={whose ? [["Jobs", link(["jobs"])]] : undefined}
      >
        <StateTabs states={FILTERS} chosen={state} />
      </Heading>
      <Card>
        <Loaded live={live}>
          {({ jobs, total }) =>
            total ? (
              <>
                <Table rows={jobs} columns={COLUMNS} />
                <Pager total={total} offset={offset} />
              </>
            ) : state || whose ? (
              <Empty>There are no such jobs.</Empty>
            ) : (
              <NoJobs />
            )
          }
        </Loaded>
      </Card>
    </>
  );
}

function Cause({ job }: { job: Job }) {
  if (job.cause) return <>{sentence(job.cause)}</>;
  return job.counts.waiting ? <a href={link(["jobs", job.id])}>Why it waits</a> : null;
}
