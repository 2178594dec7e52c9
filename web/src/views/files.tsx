import { useEffect } from "preact/hooks";
import { BAD_REQUEST, onAgent } from "../api";
import { bytes, lastPart } from "../format";
import { useLive } from "../live";
import { Card, Empty, Heading, Loaded } from "../parts/layout";
import { FileView } from "../parts/log";
import { type Column, Pager, ROWS, Table } from "../parts/table";
import { Ago } from "../parts/time";
import { link, type Route } from "../route";

const SANDBOX = /^.*?\/frameworks\/[^/]+\/executors\/([^/]+)\/runs\/[^/]+/;

interface FileInfo {
  path: string;
  size: number;
  mtime: number;
  mode: string;
}

/** The directory `path` of a sandbox, or the `file` in it. */
export function FilesView({ parts: [, agent = ""], query }: Route) {
  const { path = "", file } = query;
  const [root = path, executor = "Sandbox"] = path.match(SANDBOX) ?? [];
  const inside = path.slice(root.length).split("/").filter(Boolean);
  const steps = [executor, ...inside].map((name, depth): [string, string] => [
    name,
    link(["agents", agent, "files"], { path: [root, ...inside.slice(0, depth)].join("/") }),
  ]);
  const title = file ?? steps.pop()?.[0] ?? "";
  return (
    <>
      <Heading title={title} trail={[["Agent", link(["agents", agent])], ...steps]} />
      <Card key={`${path} ${file}`}>
        {file ? (
          <FileView agent={agent} path={`${path}/${file}`} at={query.at} />
        ) : (
          <Directory agent={agent} path={path} offset={Number(query.offset) || 0} />
        )}
      </Card>
    </>
  );
}

function fileAddress(agent: string, path: string): string {
  const file = lastPart(path);
  return link(["agents", agent, "files"], { path: path.slice(0, -file.length - 1), file });
}

function size({ mode, size }: FileInfo): string {
  if (mode.startsWith("l")) return "link";
  return mode.startsWith("-") ? bytes(size) : "";
}

function Directory({ agent, path, offset }: { agent: string; path: string; offset: number }) {
  const live = useLive<FileInfo[]>(onAgent(agent, "files/browse", { path }), 10);
  // A listing does not say where a link leads, so each is first tried as a directory.
  const isFile = live.failure?.status === BAD_REQUEST && lastPart(path) !== "";
  useEffect(() => {
    if (isFile) location.replace(fileAddress(agent, path));
  }, [isFile, agent, path]);
  function name({ path, mode }: FileInfo) {
    const address = mode.startsWith("-")
      ? fileAddress(agent, path)
      : link(["agents", agent, "files"], { path });
    return <a href={address}>{lastPart(path) + (mode.startsWith("d") ? "/" : "")}</a>;
  }
  const columns: Column<FileInfo>[] = [
    ["Name", name],
    ["Size", size, "number"],
    ["Changed", (entry) => <Ago at={entry.mtime} />, "number"],
  ];
  return (
    <Loaded live={isFile ? {} : live}>
      {(entries) =>
        entries.length ? (
          <>
            <div class="files">
              <Table rows={entries.slice(offset, offset + ROWS)} columns={columns} />
            </div>
            <Pager total={entries.length} offset={offset} />
          </>
        ) : (
          <Empty>It is empty.</Empty>
        )
      }
    </Loaded>
  );
}
