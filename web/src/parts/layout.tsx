import type { ComponentChildren } from "preact";
import { useEffect } from "preact/hooks";
import { sentence, words } from "../format";
import type { Live } from "../live";

export type Tone = "bad" | "warn" | "good" | "busy" | "plain";

interface Children {
  children?: ComponentChildren;
}

const TONES: Record<Tone, string[]> = {
  good: ["succeeded", "finished", "active", "connected"],
  busy: ["running", "starting", "staging"],
  warn: [
    "waiting",
    "held",
    "killing",
    "draining",
    "drained",
    "preempted",
    "requeued",
    "machine fault",
    "hoarding",
  ],
  plain: ["cancelled", "skipped", "killed", "ended", "suppressed", "gang ended", "removed"],
  bad: [],
};

export function toneOf(state: string): Tone {
  const tones = Object.keys(TONES) as Tone[];
  return tones.find((tone) => TONES[tone].includes(words(state))) ?? "bad";
}

export function Badge({ state }: { state: string }) {
  return <span class={`badge ${toneOf(state)}`}>{words(state)}</span>;
}

interface HeadingProps extends Children {
  title: string;
  state?: string;
  trail?: [text: string, href: string][];
}

export function Heading({ title, state, trail, children }: HeadingProps) {
  useEffect(() => {
    document.title = `${title} · Runrig`;
  }, [title]);
  return (
    <div class="heading">
      {trail && (
        <nav class="trail" aria-label="Breadcrumb">
          {trail.map(([text, href]) => (
            <a key={href} href={href}>
              {text}
            </a>
          ))}
        </nav>
      )}
      <h1>{title}</h1>
      {state && <Badge state={state} />}
      <div class="tools">{children}</div>
    </div>
  );
}

export function Card(props: Children & { title?: string; tools?: ComponentChildren }) {
  return (
    <section class="card" aria-label={props.title}>
      {(props.title || props.tools) && (
        <header>
          {props.title && <h2>{props.title}</h2>}
          {props.tools}
        </header>
      )}
      {props.children}
    </section>
  );
}

export function Callout({ tone, title, children }: Children & { tone: Tone; title: string }) {
  return (
    <div class={`callout ${tone}`}>
      <strong>{title}</strong>
      <div>{children}</div>
    </div>
  );
}

export function Empty({ command, children }: Children & { command?: string }) {
  return (
    <div class="empty">
      <p>{children}</p>
      {command && <code class="command">{command}</code>}
    </div>
  );
}

export const None = () => <Empty>There are none.</Empty>;

export type Fact = [name: string, value: ComponentChildren];

/** A list of labelled values, less those that are empty. */
export function Facts({ of }: { of: Fact[] }) {
  return (
    <dl class="facts">
      {of
        .filter(([, value]) => value || value === 0)
        .map(([name, value]) => (
          <div key={name}>
            <dt>{name}</dt>
            <dd>{value}</dd>
          </div>
        ))}
    </dl>
  );
}

interface LoadedProps<T> {
  live: Live<T>;
  children: (data: T) => ComponentChildren;
}

export function Loaded<T>({ live: { data, failure }, children }: LoadedProps<T>) {
  if (data !== undefined) return <>{children(data)}</>;
  if (failure) return <Empty>{sentence(failure.message)}</Empty>;
  return <p class="empty loading">Loading…</p>;
}

/** A `Loaded` for a view whose heading comes from what it loads. */
export function LoadedView<T>(props: LoadedProps<T>) {
  const { data, failure } = props.live;
  return (
    <>
      {!data && failure && (
        <Heading title={failure.status === 404 ? "Not found" : "Not available"} />
      )}
      <Loaded {...props} />
    </>
  );
}
