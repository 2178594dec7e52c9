import { onMaster } from "../api";
import { amount, number, resourceName } from "../format";
import { useLive, useMaster } from "../live";
import { Bar, Legend, shareOf } from "../parts/bars";
import { Chart, Spans, useHistory } from "../parts/chart";
import { Card, Empty, Heading, Loaded } from "../parts/layout";
import { type Column, Pager, Search, type Tab, Table, Tabs } from "../parts/table";
import type { Route } from "../route";
import type { Account, Amounts, Paged, Role } from "../types";
import { LendingIsOff } from "./preemption";

export function RolesView({ query }: Route) {
  const live = useLive<Paged<Role>>(onMaster("roles", { q: query.q, offset: query.offset }));
  const history = useHistory(query.span);
  const { capacity } = useMaster();
  const resources = Object.keys(capacity);
  const resource = query.resource ?? resources[0] ?? "cpus";
  const tabs = resources.map((name): Tab => [name, resourceName(name)]);
  return (
    <>
      <Heading title="Roles">
        <Search label="Find a role" />
      </Heading>
      <LendingIsOff />
      <Card
        title="Accounts"
        tools={tabs.length > 0 && <Tabs name="resource" chosen={resource} options={tabs} />}
      >
        <Loaded live={live}>
          {(roles) =>
            roles.total ? (
              <>
                <Table rows={roles.rows} columns={columns(roles.rows, resource, capacity)} />
                <Key />
                <Pager {...roles} />
              </>
            ) : query.q ? (
              <Empty>No role has such a name.</Empty>
            ) : (
              <Empty command="runrig role set vision --guarantee cpus=64,mem=256G">
                A role appears once it has work or a setting. To guarantee a team its share:
              </Empty>
            )
          }
        </Loaded>
      </Card>
      <Card title="Dominant shares over time" tools={<Spans span={query.span} />}>
        <Loaded live={history}>
          {({ times, shares }) =>
            shares.length ? (
              <Chart times={times} lines={shares} unit="share" />
            ) : (
              <Empty>No role has been allocated anything in this time.</Empty>
            )
          }
        </Loaded>
      </Card>
    </>
  );
}

const Key = () => (
  <Legend
    of={[
      ["allocated", "allocated"],
      ["idle-reserved", "reserved and not allocated (these two are consumed)"],
      ["offered", "offered"],
      ["mark guarantees", "guarantee"],
      ["mark limits", "limit"],
    ]}
  />
);

function columns(roles: Role[], resource: string, capacity: Amounts): Column<Role>[] {
  const of = (role: Role, account: Account) => role[account][resource] ?? 0;
  const reach = (role: Role) => [
    of(role, "consumed") + of(role, "offered"),
    of(role, "guarantees"),
    Math.min(of(role, "limits"), capacity[resource] ?? 0),
  ];
  const scale = Math.max(...roles.flatMap(reach));
  const figure = (title: string, account: Account): Column<Role> => [
    title,
    (role) => (resource in role[account] ? amount(resource, of(role, account)) : ""),
    "number",
  ];
  const bar = (role: Role) => (
    <Bar
      whole={scale}
      segments={[
        ["allocated", of(role, "allocated")],
        ["idle-reserved", of(role, "consumed") - of(role, "allocated")],
        ["offered", of(role, "offered")],
      ]}
    >
      {(["guarantees", "limits"] as const)
        .filter((bound) => resource in role[bound] && of(role, bound) <= scale)
        .map((bound) => (
          <i
            key={bound}
            class={`mark ${bound}`}
            style={{ left: shareOf(of(role, bound), scale) }}
          />
        ))}
    </Bar>
  );
  const loan = (role: Role) =>
    (["lent", "borrowed"] as const)
      .filter((side) => of(role, side))
      .map((side) => (
        <span key={side} class={`badge ${side === "lent" ? "busy" : "warn"}`}>
          {side} {amount(resource, of(role, side))}
        </span>
      ));
  const names = new Set(roles.map((role) => role.name));
  return [
    ["Role", (role) => <Name role={role} shown={names} />],
    ["Against its quota", bar, "wide"],
    figure("Offered", "offered"),
    figure("Allocated", "allocated"),
    figure("Reserved", "reserved"),
    figure("Consumed", "consumed"),
    figure("Guarantee", "guarantees"),
    figure("Limit", "limits"),
    ["Loan", loan],
    ["Waiting", (role) => (role.waiting ? number(role.waiting) : ""), "number"],
  ];
}

/** A role's name, of which only the last part is shown under its parent. */
function Name({ role, shown }: { role: Role; shown: Set<string> }) {
  const path = role.name.split("/");
  const ancestors = path.slice(1).filter((_, at) => shown.has(path.slice(0, at + 1).join("/")));
  const isUnderParent = shown.has(path.slice(0, -1).join("/"));
  const notes = [
    role.weight !== 1 && `weight ${number(role.weight)}`,
    !role.preemptible && "not preemptible",
  ].filter(Boolean);
  return (
    <div title={role.name} style={{ paddingLeft: `${Math.min(ancestors.length, 6)}em` }}>
      <b class={isUnderParent ? "child" : undefined}>{isUnderParent ? path.at(-1) : role.name}</b>
      {notes.length > 0 && <small class="quiet">{notes.join(", ")}</small>}
    </div>
  );
}
