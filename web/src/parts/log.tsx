// A window onto a file of any size, read through the master.

import { useLayoutEffect, useRef } from "preact/hooks";
import { get, hasToken, onAgent, send } from "../api";
import { bytes, lastPart } from "../format";
import { useRepeated } from "../live";
import { here, link } from "../route";
import { Action } from "./action";
import { Card, Empty, Loaded } from "./layout";
import { Tabs } from "./table";

const WINDOW = 64 * 1024;
// biome-ignore-start lint/suspicious/noControlCharactersInRegex: they are what is looked for.
const TERMINAL_CODES = /\x1b\[[0-?]{0,40}[ -/]{0,4}[@-~]/g;
const CONTROLS = /[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]/g;
// biome-ignore-end lint/suspicious/noControlCharactersInRegex: as above.

interface Extent {
  /** What came before this was dropped by the agent's cap on logs. */
  start: number;
  size: number;
}

interface Window extends Extent {
  from: number;
  to: number;
  text: string;
  isBinary: boolean;
}

interface FileProps {
  agent: string;
  path: string;
  /** The first byte to show. Without it, the end is followed. */
  at?: string;
  /** It is removed if nothing is written to it, which is no error. */
  mayGo?: boolean;
}

async function extentOf({ agent, path, mayGo }: FileProps): Promise<Extent> {
  const answer = await get<{ offset: number; start?: number }>(
    onAgent(agent, "files/read", { path, offset: -1, missing: mayGo ? "empty" : null }),
  );
  return { start: answer.start ?? 0, size: answer.offset };
}

async function read(props: FileProps, previous?: Window): Promise<Window> {
  const { agent, path, at } = props;
  const { start, size } = await extentOf(props);
  if (!size) return { start, size, from: 0, to: 0, text: "", isBinary: false };
  const from = Math.max(start, Math.min(size, at ? Math.floor(Number(at)) || 0 : size - WINDOW));
  const to = Math.min(size, from + WINDOW);
  if (previous?.from === from && previous.to === to) return { ...previous, start, size };
  const { data } = await get<{ data: string }>(
    onAgent(agent, "files/read", { path, offset: from, length: to - from }),
  );
  const isBinary = (data.match(/[\0\ufffd]/g)?.length ?? 0) > 8 + data.length / 20;
  const text = isBinary ? data.replace(/[^ -~\n]/g, ".") : readable(data);
  return { start, size, from, to, text, isBinary };
}

/** Returns output as a terminal would leave it: no colour codes, and each bar's last state. */
function readable(data: string): string {
  const lines = data.replace(TERMINAL_CODES, "").split("\n");
  const shown = lines.map((line) => line.split("\r").findLast(Boolean) ?? "");
  return shown.join("\n").replace(CONTROLS, "\ufffd");
}

export function FileView(props: FileProps) {
  const { agent, path, at } = props;
  const live = useRepeated<Window>(`${agent} ${path} ${at}`, (old) => read(props, old), 1);
  return (
    <Loaded live={live}>
      {(window) => (
        <>
          {window.isBinary && <p class="quiet">This is not text. Other bytes are shown as dots.</p>}
          {window.size ? <Text text={window.text} follow={!at} /> : <Empty>It is empty.</Empty>}
          <p class="pager">
            <span>{live.failure?.message ?? describe(window, !at)}</span>
            <Paging window={window} following={!at} />
            <Download agent={agent} path={path} />
          </p>
        </>
      )}
    </Loaded>
  );
}

function describe({ start, size, from, to }: Window, following: boolean): string {
  const part = following
    ? `the last ${bytes(to - from)}`
    : `${bytes(to - from)} from ${bytes(from)}`;
  const shown = to - from === size ? `the whole file, ${bytes(size)}` : `${part} of ${bytes(size)}`;
  const dropped = start ? `; the agent has dropped the first ${bytes(start)}` : "";
  return `${following ? "Following" : "Showing"} ${shown}${dropped}`;
}

function Paging({ window, following }: { window: Window; following: boolean }) {
  const steps: [string, boolean, number | null][] = [
    ["Start", window.from > window.start, 0],
    ["Earlier", window.from > window.start, Math.max(0, window.from - WINDOW)],
    ["Later", !following && window.to < window.size, window.to],
    ["Follow", !following, null],
  ];
  return steps
    .filter(([, isPossible]) => isPossible)
    .map(([text, , at]) => (
      <a key={text} class="button" href={here({ at })}>
        {text}
      </a>
    ));
}

/** A log's text, which keeps to its end unless the reader has scrolled away. */
function Text({ text, follow }: { text: string; follow: boolean }) {
  const box = useRef<HTMLPreElement>(null);
  const isAtEnd = useRef(true);
  useLayoutEffect(() => {
    if (!follow || isAtEnd.current) box.current?.scrollTo(0, follow ? box.current.scrollHeight : 0);
  }, [text, follow]);
  return (
    <pre
      class="log"
      ref={box}
      // biome-ignore lint/a11y/noNoninteractiveTabindex: the keyboard must be able to scroll it.
      tabIndex={0}
      onScroll={({ currentTarget: { scrollHeight, scrollTop, clientHeight } }) => {
        isAtEnd.current = scrollHeight - scrollTop - clientHeight < 8;
      }}
    >
      {text}
    </pre>
  );
}

/** A button that downloads a file, since a plain link cannot carry the token. */
function Download({ agent, path }: FileProps) {
  const address = onAgent(agent, "files/download", { path });
  async function save() {
    const anchor = document.createElement("a");
    anchor.href = URL.createObjectURL(await (await send(address, { signal: null })).blob());
    anchor.download = lastPart(path);
    anchor.click();
    URL.revokeObjectURL(anchor.href);
  }
  return hasToken() ? (
    <Action text="Download" run={save} />
  ) : (
    <a class="button" href={address} download>
      Download
    </a>
  );
}

interface OutputProps {
  title: string;
  agent: string;
  sandbox: string;
  hasFailed: boolean;
  /** Nothing was written to either log, so the sandbox may be gone. */
  isEmpty?: boolean;
  mayGo?: boolean;
  hasFiles?: boolean;
  /** The paths of the logs that are on the user's own file system. */
  elsewhere?: Record<string, string | null>;
  query: Record<string, string>;
}

/** A task's stdout and stderr. A failed task's stderr comes first, if it wrote any. */
export function Output(props: OutputProps) {
  const { title, agent, sandbox, hasFailed, isEmpty, hasFiles = true, elsewhere, query } = props;
  const mustChoose = hasFailed && !query.file && !isEmpty && !elsewhere?.stderr;
  const errors = useRepeated(
    mustChoose ? `${agent} ${sandbox}` : null,
    () => extentOf({ agent, path: `${sandbox}/stderr` }),
    60,
  );
  const file = query.file ?? (errors.data?.size ? "stderr" : "stdout");
  const tools = (
    <>
      <Tabs name="file" chosen={file} options={["stdout", "stderr"].map((name) => [name, name])} />
      {hasFiles && <a href={link(["agents", agent, "files"], { path: sandbox })}>All files</a>}
    </>
  );
  function content() {
    const place = elsewhere?.[file];
    if (place) {
      return (
        <Empty>
          It is written to <code>{place}</code>.
        </Empty>
      );
    }
    if (isEmpty) return <Empty>It is empty.</Empty>;
    return (
      <FileView
        key={sandbox + file}
        agent={agent}
        path={`${sandbox}/${file}`}
        at={query.at}
        mayGo={props.mayGo}
      />
    );
  }
  return (
    <Card title={title} tools={tools}>
      <Loaded live={mustChoose ? errors : { data: { start: 0, size: 0 } }}>{content}</Loaded>
    </Card>
  );
}
