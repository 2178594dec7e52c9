import { type FunctionComponent, render } from "preact";
import { useEffect } from "preact/hooks";
import { get, hasToken, onMaster, signOut, takeTokenFromAddress } from "./api";
import { Connection } from "./connection";
import { sentence } from "./format";
import { type Master, MasterContext, paceFor, refreshAll, useRepeated } from "./live";
import { Empty, Heading } from "./parts/layout";
import { link, type Route, useRoute } from "./route";
import type { Pulse } from "./types";
import { AgentView } from "./views/agent";
import { AgentsView } from "./views/agents";
import { FilesView } from "./views/files";
import { FrameworkView } from "./views/framework";
import { FrameworksView } from "./views/frameworks";
import { JobTaskView, JobView } from "./views/job";
import { JobsView } from "./views/jobs";
import { OverviewView } from "./views/overview";
import { PreemptionView } from "./views/preemption";
import { RolesView } from "./views/roles";
import { SignIn } from "./views/sign-in";
import { TaskView } from "./views/task";

const SECTIONS = ["", "jobs", "roles", "preemption", "agents", "frameworks"];
const VIEWS: [pattern: string[], view: FunctionComponent<Route>][] = [
  [[], OverviewView],
  [["jobs"], JobsView],
  [["jobs", "*"], JobView],
  [["jobs", "*", "*"], JobTaskView],
  [["roles"], RolesView],
  [["preemption"], PreemptionView],
  [["agents"], AgentsView],
  [["agents", "*"], AgentView],
  [["agents", "*", "files"], FilesView],
  [["frameworks"], FrameworksView],
  [["frameworks", "*"], FrameworkView],
  [["frameworks", "*", "tasks", "*"], TaskView],
];

function viewOf({ parts }: Route): FunctionComponent<Route> {
  const fits = (pattern: string[]) =>
    pattern.length === parts.length && pattern.every((part, at) => [parts[at], "*"].includes(part));
  return VIEWS.find(([pattern]) => fits(pattern))?.[1] ?? NoSuchView;
}

const NoSuchView = () => (
  <>
    <Heading title="No such view" />
    <Empty>Nothing has this address. The views are listed above.</Empty>
  </>
);

async function takePulse(): Promise<Master> {
  const pulse = await get<Pulse>(onMaster("pulse"));
  paceFor(pulse.agents);
  return { ...pulse, skew: pulse.now - Date.now() / 1000 };
}

function App() {
  const route = useRoute();
  const pulse = useRepeated("pulse", takePulse);
  const master = pulse.data;
  const View = viewOf(route);
  const address = link(route.parts);
  const mustSignIn = pulse.failure?.status === 401;
  useEffect(() => {
    if (address) scrollTo(0, 0);
  }, [address]);
  return (
    <>
      <TopBar master={master} section={route.parts[0] ?? ""} hasViews={!mustSignIn} />
      <main class={pulse.failure && master ? "stale" : undefined}>
        {mustSignIn ? <SignIn /> : <Connection pulse={pulse} />}
        {master && (
          <MasterContext.Provider value={master}>
            <View key={address} {...route} />
          </MasterContext.Provider>
        )}
      </main>
      <footer>
        {master && <span>{`Runrig ${master.version} on ${master.host}`}</span>}
        <a href="ui/licences.txt">Licences</a>
      </footer>
    </>
  );
}

interface TopBarProps {
  master?: Master;
  section: string;
  hasViews: boolean;
}

function TopBar({ master, section, hasViews }: TopBarProps) {
  return (
    <header class="top">
      <a class="brand" href="#/">
        <img src="ui/icon.svg" alt="" width="22" height="22" />
        Runrig {master?.cluster && <span class="quiet">{master.cluster}</span>}
      </a>
      {hasViews && (
        <nav aria-label="Views">
          {SECTIONS.map((name) => (
            <a key={name} href={link([name])} aria-current={name === section && "page"}>
              {sentence(name || "overview")}
            </a>
          ))}
        </nav>
      )}
      {master && hasToken() && (
        <span class="who">
          {master.principal}
          <button type="button" onClick={signOut}>
            Sign out
          </button>
        </span>
      )}
    </header>
  );
}

takeTokenFromAddress();
addEventListener("hashchange", () => takeTokenFromAddress() && refreshAll());
render(<App />, document.getElementById("app") as HTMLElement);
