import { duration, moment } from "../format";
import { useNow } from "../live";

export function Ago({ at }: { at: number | null }) {
  const now = useNow();
  return at === null ? null : <time title={moment(at)}>{duration(now - at, 1)}&nbsp;ago</time>;
}

/** The time from `from` to `to`, which keeps counting while there is no `to`. */
export function Elapsed({ from, to }: { from: number | null; to?: number | null }) {
  const now = useNow();
  return from === null ? null : <time title={moment(from)}>{duration((to ?? now) - from)}</time>;
}

export function Countdown({ to }: { to: number }) {
  const left = to - useNow();
  return (
    <time title={moment(to)}>{left > 0 ? `in\u00a0${duration(Math.ceil(left))}` : "now"}</time>
  );
}
