import { number } from "../format";
import { useLive, useMaster } from "../live";
import { type Counts, onQueue, STATES } from "../queue";
import type { Why as Explanation, Job } from "../queue-types";
import { link } from "../route";
import { Bar, Meter, type Segment } from "./bars";

const NEARLY_ALL = 0.9;
const AGENTS_PER_SECOND = 1000;

export const JobLink = ({ job }: { job: Job }) => (
  <a href={link(["jobs", job.id])}>
    {job.name} <span class="quiet">#{job.id}</span>
  </a>
);

export const tally = (counts: Counts) =>
  STATES.filter((state) => counts[state])
    .map((state) => `${number(counts[state] ?? 0)}\u00a0${state}`)
    .join(", ");

export function Progress({ job }: { job: Job }) {
  const order = ["succeeded", "failed", "cancelled", "skipped", "running"] as const;
  return (
    <div class="meter">
      <span>{tally(job.counts)}</span>
      <Bar whole={job.tasks} segments={order.map((s): Segment => [s, job.counts[s]])} />
    </div>
  );
}

export function PeakMemory({ peak, job }: { peak: number | null; job: Job }) {
  if (peak === null) return null;
  const paint = peak >= NEARLY_ALL * job.mem_mb ? "failed" : "allocated";
  return <Meter resource="mem" used={peak} whole={job.mem_mb} paint={paint} />;
}

/** Why a job waits. An answer looks at every agent, so a large cluster is asked rarely. */
export function Why({ job }: { job: Job }) {
  const seconds = 4 + useMaster().agents / AGENTS_PER_SECOND;
  const { data, failure } = useLive<Explanation>(onQueue("/why", { job: job.id }), seconds);
  return <>{data?.text ?? failure?.message ?? "…"}</>;
}
