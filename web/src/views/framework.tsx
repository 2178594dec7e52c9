import { onMaster } from "../api";
import { amounts, count, number, words } from "../format";
import { useLive } from "../live";
import { Callout, Card, Facts, Heading, Loaded, LoadedView, None } from "../parts/layout";
import { type Column, Search, type Tab, Table, Tabs } from "../parts/table";
import { AgentLink, TaskTable } from "../parts/tasks";
import { Ago, Countdown, Elapsed } from "../parts/time";
import { link, type Route } from "../route";
import type { Explained, Framework, Paged, Placed, Request, TaskRow } from "../types";
import { Roles } from "./frameworks";

const LISTS: Tab[] = [
  ["", "Present"],
  ["yes", "Ended, failures first"],
];
const PLACED: Column<Placed>[] = [
  ["Agent", (placed) => <AgentLink of={placed} />],
  ["Role", (placed) => placed.role],
  ["Resources", (placed) => amounts(placed.amounts)],
];
const OFFERS: Column<Placed>[] = [
  ...PLACED,
  ["Held for", (offer) => <Elapsed from={offer.at} />, "number"],
];
const FILTERS: Column<Placed>[] = [
  ...PLACED,
  ["Expires", (filter) => <Countdown to={filter.at} />, "number"],
];
const REQUESTS: Column<Request>[] = [
  ["Wanted", (request) => count(request.count, "task") + (request.gang ? ", all at once" : "")],
  ["Each needs", (request) => amounts(request.each)],
  ["Role", (request) => request.role],
  ["Priority", (request) => request.priority || null, "number"],
  ["No room for", (request) => <Elapsed from={request.since} />, "number"],
];

export function FrameworkView({ parts: [, id = ""], query }: Route) {
  const { q, ended, offset } = query;
  const live = useLive<Framework>(onMaster("framework", { framework: id }));
  const tasks = useLive<Paged<TaskRow>>(
    onMaster("framework-tasks", { framework: id, q, ended, offset }),
  );
  const tools = (
    <>
      <Tabs name="ended" chosen={ended} options={LISTS} />
      <Search label="Find a task" />
    </>
  );
  return (
    <LoadedView live={live}>
      {(framework) => (
        <>
          <Heading
            title={framework.name || id}
            state={framework.state}
            trail={[["Frameworks", link(["frameworks"])]]}
          />
          {framework.hoarding && (
            <Callout tone="warn" title="It is hoarding offers">
              It leaves them unanswered. The master takes each back once another can use it.
            </Callout>
          )}
          {framework.request_count > 0 && <WhyItWaits id={id} />}
          <About framework={framework} />
          <div class="columns">
            <Some
              title="Offers held"
              total={framework.offers}
              order="oldest"
              rows={framework.oldest_offers}
              columns={OFFERS}
            />
            <Some
              title="Filters"
              total={framework.filter_count}
              order="longest"
              rows={framework.longest_filters}
              columns={FILTERS}
            />
          </div>
          {framework.request_count > 0 && (
            <Some
              title="Demand"
              total={framework.request_count}
              order="oldest"
              rows={framework.requests}
              columns={REQUESTS}
            />
          )}
          <Card title="Tasks" tools={tools}>
            <Loaded live={tasks}>{(page) => <TaskTable tasks={page} of="Framework" />}</Loaded>
          </Card>
        </>
      )}
    </LoadedView>
  );
}

function About({ framework }: { framework: Framework }) {
  return (
    <Card>
      <Facts
        of={[
          ["Allocated", amounts(framework.allocated)],
          ["Offered", amounts(framework.offered)],
          ["Roles", <Roles key="roles" roles={framework.roles} most={20} />],
          ["User", framework.user],
          ["Principal", framework.principal],
          ["Subscribed", <Ago key="subscribed" at={framework.registered_at} />],
          ["Id", framework.id],
          ["Capabilities", framework.capabilities.map(words).join(", ")],
        ]}
      />
    </Card>
  );
}

interface SomeProps<Row> {
  title: string;
  total: number;
  order: string;
  rows: Row[];
  columns: Column<Row>[];
}

function Some<Row>({ title, total, order, rows, columns }: SomeProps<Row>) {
  const note = total > rows.length && (
    <span class="quiet">{`The ${rows.length} ${order} of ${number(total)}`}</span>
  );
  return (
    <Card title={title} tools={note}>
      {total ? <Table rows={rows} columns={columns} /> : <None />}
    </Card>
  );
}

function WhyItWaits({ id }: { id: string }) {
  const { data } = useLive<Explained>(onMaster("framework-why", { framework: id }), 4);
  if (!data?.requests.length) return null;
  return (
    <Callout tone="warn" title="Why it waits">
      {data.requests.map((request, index) => (
        <p key={index}>
          {count(request.count, "task")} of {amounts(request.each)} in {request.role}.{" "}
          {request.reasons.map(({ text, agents }) => `${text} (${count(agents, "agent")}). `)}
        </p>
      ))}
    </Callout>
  );
}
