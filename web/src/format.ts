import type { Amounts } from "./types";

const NAMES: Record<string, string> = { cpus: "CPUs", mem: "Memory", gpus: "GPUs", disk: "Disk" };
const BYTE_UNITS = ["B", "KiB", "MiB", "GiB", "TiB", "PiB"];
const TIME_UNITS = [
  ["d", 86400],
  ["h", 3600],
  ["min", 60],
  ["s", 1],
] as const;
const rough = new Intl.NumberFormat("en", { maximumFractionDigits: 1 });
const fine = new Intl.NumberFormat("en", { maximumFractionDigits: 3 });

export const number = (value: number) => (value < 1 ? fine : rough).format(value);

export const percent = (share: number) =>
  share > 0 && share < 0.005 ? "<1%" : `${Math.round(share * 100)}%`;

export const count = (value: number, noun: string) =>
  `${number(value)} ${noun}${value === 1 ? "" : "s"}`;

export function bytes(value: number): string {
  const step = Math.min(Math.max(0, Math.floor(Math.log2(value) / 10)), BYTE_UNITS.length - 1);
  return `${number(value / 1024 ** step)}\u00a0${BYTE_UNITS[step]}`;
}

export const resourceName = (name: string) => (Object.hasOwn(NAMES, name) && NAMES[name]) || name;

export const amount = (name: string, value: number) =>
  value && (name === "mem" || name === "disk") ? bytes(value * 2 ** 20) : number(value);

export function amounts(all: Amounts): string {
  const order = Object.keys(NAMES).reverse();
  const parts = Object.entries(all)
    .filter(([, value]) => value > 0)
    .sort(([one], [other]) => order.indexOf(other) - order.indexOf(one))
    .map(([name, value]) => {
      if (name === "cpus" || name === "gpus") return count(value, name.slice(0, 3).toUpperCase());
      return name === "mem" ? amount(name, value) : `${amount(name, value)} ${name}`;
    });
  return parts.map((part) => part.replaceAll(" ", "\u00a0")).join(", ");
}

/** Returns a time in its two largest units, as in "2 h 5 min", or only its largest. */
export function duration(seconds: number, units: 1 | 2 = 2): string {
  const whole = Math.max(0, Math.round(seconds));
  const at = TIME_UNITS.findIndex(([, size]) => whole >= size);
  const [large, small] = [TIME_UNITS[at], TIME_UNITS[at + 1]];
  if (!large) return "0\u00a0s";
  const rest = small && units > 1 ? Math.floor((whole % large[1]) / small[1]) : 0;
  const text = `${Math.floor(whole / large[1])} ${large[0]}${rest ? ` ${rest} ${small?.[0]}` : ""}`;
  return text.replaceAll(" ", "\u00a0");
}

export const moment = (seconds: number) => new Date(seconds * 1000).toLocaleString();

/** TASK_GONE_BY_OPERATOR becomes "gone by operator". */
export const words = (constant: string) =>
  constant
    .replace(/^(TASK|REASON)_/, "")
    .replaceAll("_", " ")
    .toLowerCase();

export const sentence = (text: string | null) =>
  text ? text.charAt(0).toUpperCase() + text.slice(1) : "";

export const lastPart = (path: string) => path.slice(path.lastIndexOf("/") + 1);

export const shellWords = (command: string[]) =>
  command
    .map((word) => (/^[\w@%+=:,./{}-]+$/.test(word) ? word : `'${word.replaceAll("'", "'\\''")}'`))
    .join(" ");
