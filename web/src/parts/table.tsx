import type { ComponentChildren } from "preact";
import { useEffect, useRef, useState } from "preact/hooks";
import { number, sentence } from "../format";
import { currentRoute, here } from "../route";

export const ROWS = 50;

export type Column<Row> = [
  title: string,
  cell: (row: Row) => ComponentChildren,
  kind?: "number" | "wide",
];

/** A table. An empty cell shows a dash, and a column whose cells are all null is left out. */
export function Table<Row>({ rows, columns: all }: { rows: Row[]; columns: Column<Row>[] }) {
  const columns = all.filter(([, cell]) => rows.some((row) => cell(row) !== null));
  return (
    <table>
      <thead>
        <tr>
          {columns.map(([title, , kind]) => (
            <th key={title} scope="col" class={kind}>
              {title}
            </th>
          ))}
        </tr>
      </thead>
      <tbody>
        {rows.map((row, index) => (
          <tr key={index}>
            {columns.map(([title, cell, kind]) => (
              <td key={title} class={kind} data-title={title}>
                {cell(row) || null}
              </td>
            ))}
          </tr>
        ))}
      </tbody>
    </table>
  );
}

export function Pager({ total, offset }: { total: number; offset: number }) {
  if (total <= ROWS && !offset) return null;
  const end = Math.min(total, offset + ROWS);
  return (
    <p class="pager">
      <span>{`${number(Math.min(offset + 1, end))}–${number(end)} of ${number(total)}`}</span>
      {offset > 0 && (
        <a class="button" href={here({ offset: Math.max(0, offset - ROWS) || null })}>
          Previous
        </a>
      )}
      {end < total && (
        <a class="button" href={here({ offset: end })}>
          Next
        </a>
      )}
    </p>
  );
}

export function Search({ label }: { label: string }) {
  const inAddress = currentRoute().query.q ?? "";
  const [text, setText] = useState(inAddress);
  const timer = useRef(0);
  useEffect(() => setText(inAddress), [inAddress]);
  useEffect(() => () => clearTimeout(timer.current), []);
  function type(typed: string) {
    setText(typed);
    clearTimeout(timer.current);
    timer.current = setTimeout(() => location.replace(here({ q: typed, offset: null })), 250);
  }
  return (
    <input
      type="search"
      aria-label={label}
      placeholder={label}
      value={text}
      onInput={(event) => type(event.currentTarget.value)}
    />
  );
}

export type Tab = [value: string, text: string];

interface TabsProps {
  /** The key in the address's query. */
  name: string;
  chosen?: string;
  options: Tab[];
}

export function Tabs({ name, chosen = "", options }: TabsProps) {
  return (
    <div class="tabs">
      {options.map(([value, text]) => (
        <a
          key={value}
          href={here({ [name]: value, offset: null, at: null })}
          aria-current={value === chosen}
        >
          {text}
        </a>
      ))}
    </div>
  );
}

/** Tabs that filter by state: "All", and then one for each. */
export function StateTabs(props: {
  states: string[];
  chosen?: string;
  counts?: (state: string) => number;
}) {
  const options = ["", ...props.states].map(
    (state): Tab => [
      state,
      sentence(state || "all") + (props.counts ? ` ${number(props.counts(state))}` : ""),
    ],
  );
  return <Tabs name="state" chosen={props.chosen} options={options} />;
}
