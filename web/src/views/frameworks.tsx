import { onMaster } from "../api";
import { amounts, number } from "../format";
import { useLive } from "../live";
import { Badge, Card, Empty, Heading, Loaded } from "../parts/layout";
import { type Column, Pager, Search, Table } from "../parts/table";
import { link, type Route } from "../route";
import type { FrameworkRow, Paged } from "../types";

const unlessNone = (value: number) => (value ? number(value) : "");

export function Roles({ roles, most }: { roles: FrameworkRow["roles"]; most: number }) {
  return (
    <>
      {roles.slice(0, most).map(({ name, suppressed }, index) => (
        <span key={name}>
          {index > 0 && ", "}
          {name}
          {suppressed && (
            <>
              {" "}
              <Badge state="suppressed" />
            </>
          )}
        </span>
      ))}
      {roles.length > most && <span class="quiet"> and more</span>}
    </>
  );
}

const COLUMNS: Column<FrameworkRow>[] = [
  ["Framework", ({ id, name }) => <a href={link(["frameworks", id])}>{name || id}</a>],
  ["State", (row) => <Badge state={row.hoarding ? "hoarding" : row.state} />],
  ["Roles", (row) => <Roles roles={row.roles} most={3} />],
  ["Allocated", (row) => amounts(row.allocated)],
  ["Offered", (row) => amounts(row.offered)],
  ["Tasks", (row) => unlessNone(row.tasks), "number"],
  ["Waiting", (row) => unlessNone(row.waiting), "number"],
  ["Failed", (row) => unlessNone(row.failed), "number"],
];

export function FrameworksView({ query: { q, offset } }: Route) {
  const live = useLive<Paged<FrameworkRow>>(onMaster("frameworks", { q, offset }));
  return (
    <>
      <Heading title="Frameworks">
        <Search label="Find a framework" />
      </Heading>
      <Card>
        <Loaded live={live}>
          {(frameworks) => (
            <>
              {frameworks.total ? (
                <Table rows={frameworks.rows} columns={COLUMNS} />
              ) : q ? (
                <Empty>No framework has such a name or id.</Empty>
              ) : (
                <Empty>
                  None has subscribed. The job queue does so with its first job, and any Mesos
                  framework can use this master's address.
                </Empty>
              )}
              <Pager {...frameworks} />
            </>
          )}
        </Loaded>
      </Card>
    </>
  );
}
