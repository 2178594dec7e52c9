import { useEffect, useRef, useState } from "preact/hooks";
import uPlot from "uplot";
import { onMaster } from "../api";
import { number, percent } from "../format";
import { useLive } from "../live";
import type { History, Line } from "../types";
import { Legend } from "./bars";
import { type Tab, Tabs } from "./table";

const HEIGHTS = { share: 180, count: 110 };
const WHOLE_STEPS = Array.from({ length: 10 }, (_, power) => [1, 2, 5].map((n) => n * 10 ** power));
const LEAST_SECONDS = 60;
const SPANS: Tab[] = [
  ["", "15 min"],
  ["6h", "6 h"],
  ["7d", "7 d"],
];
const dark = matchMedia("(prefers-color-scheme: dark)");

export const useHistory = (span?: string) => useLive<History>(onMaster("history", { span }), 5);

export const Spans = ({ span }: { span?: string }) => (
  <Tabs name="span" chosen={span} options={SPANS} />
);

interface ChartProps {
  times: number[];
  lines: Line[];
  unit: "share" | "count";
}

/** A chart over time. Its legend gives the values under the pointer, or else the latest. */
export function Chart({ times, lines, unit }: ChartProps) {
  const box = useRef<HTMLDivElement>(null);
  const plot = useRef<uPlot>(null);
  const [pointed, setPointed] = useState<number | null>(null);
  const show = unit === "share" ? percent : number;

  useEffect(() => {
    const element = box.current;
    if (!element) return;
    const made = new uPlot(options(element, lines.length, unit, setPointed), [], element);
    const resizes = new ResizeObserver(() =>
      made.setSize({ width: element.clientWidth, height: HEIGHTS[unit] }),
    );
    const repaint = () => made.redraw();
    plot.current = made;
    resizes.observe(element);
    dark.addEventListener("change", repaint);
    return () => {
      dark.removeEventListener("change", repaint);
      resizes.disconnect();
      made.destroy();
    };
  }, [lines.length, unit]);
  useEffect(() => {
    plot.current?.setData([times, ...lines.map((line) => line.values)]);
  }, [times, lines]);

  return (
    <>
      <div class="chart" ref={box} aria-hidden="true" />
      <Legend
        of={lines.map((line, index) => [
          `series-${index}`,
          `${line.name} ${show(line.values.at(pointed ?? -1) ?? 0)}`,
        ])}
      />
    </>
  );
}

function options(
  element: HTMLElement,
  lines: number,
  unit: ChartProps["unit"],
  onPoint: (index: number | null) => void,
): uPlot.Options {
  const colour = (name: string) => () => getComputedStyle(element).getPropertyValue(`--${name}`);
  const axis = {
    stroke: colour("quiet"),
    ticks: { show: false },
    font: "11px system-ui, sans-serif",
  };
  const series = Array.from({ length: lines }, (_, index) => ({
    stroke: colour(`series-${index}`),
    fill: lines === 1 ? () => `${colour("series-0")()}22` : undefined,
    width: 2,
    points: { show: false },
  }));
  return {
    width: element.clientWidth,
    height: HEIGHTS[unit],
    legend: { show: false },
    cursor: { y: false, drag: { x: false } },
    hooks: { setCursor: [(self) => onPoint(self.cursor.idx ?? null)] },
    scales: {
      x: { range: (_, least, most) => [Math.min(least, most - LEAST_SECONDS), most] },
      y: {
        range: (_, __, most) => [0, unit === "share" ? ceiling(most) : Math.max(4, most * 1.1)],
      },
    },
    series: [{}, ...series],
    axes: [
      {
        ...axis,
        size: 28,
        space: 64,
        grid: { show: false },
        values: (_, times, __, ___, step) => times.map(tick(step)),
      },
      {
        ...axis,
        size: 48,
        space: 24,
        incrs: unit === "share" ? [0.01, 0.05, 0.25] : WHOLE_STEPS.flat(),
        grid: { stroke: colour("line"), width: 1 },
        values: (_, values) => values.map(unit === "share" ? percent : compact.format),
      },
    ],
  };
}

const compact = new Intl.NumberFormat("en", { notation: "compact" });

const ceiling = (share: number) => [0.05, 0.25].find((step) => share < step) ?? 1;

function tick(step: number): (seconds: number) => string {
  const style: Intl.DateTimeFormatOptions =
    step >= 86400
      ? { month: "short", day: "numeric" }
      : { timeStyle: step < 60 ? "medium" : "short", hourCycle: "h23" };
  return (seconds) => new Date(seconds * 1000).toLocaleString(undefined, style);
}
