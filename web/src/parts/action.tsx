import { useState } from "preact/hooks";
import { asFailure, refreshAll } from "../live";

interface ActionProps {
  text: string;
  run: () => Promise<void>;
  /** If given, it is asked first. */
  question?: string;
}

export function Action({ text, run, question }: ActionProps) {
  const [phase, setPhase] = useState<"ready" | "asking" | "running">("ready");
  const [problem, setProblem] = useState("");
  async function go() {
    setPhase("running");
    setProblem("");
    await run().catch((error) => setProblem(asFailure(error).message));
    setPhase("ready");
    refreshAll();
  }
  const isAsking = phase === "asking";
  return (
    <span class="action">
      <span role="alert" class={problem ? "problem" : undefined}>
        {isAsking ? question : problem}
      </span>
      <button
        type="button"
        class={isAsking ? "danger" : undefined}
        disabled={phase === "running"}
        onClick={question && !isAsking ? () => setPhase("asking") : go}
      >
        {isAsking ? `Yes, ${text.toLowerCase()}` : text}
      </button>
      {isAsking && (
        <button type="button" onClick={() => setPhase("ready")}>
          No
        </button>
      )}
    </span>
  );
}
