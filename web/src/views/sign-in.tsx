import { useState } from "preact/hooks";
import { signIn } from "../api";
import { asFailure, refreshAll } from "../live";
import { Heading } from "../parts/layout";

export function SignIn() {
  const [problem, setProblem] = useState("");
  async function submit(form: HTMLFormElement) {
    const fields = new FormData(form);
    try {
      await signIn(String(fields.get("principal")).trim(), String(fields.get("secret")));
      refreshAll();
    } catch (error) {
      const { status, message } = asFailure(error);
      setProblem(status === 401 ? "The master knows no such principal and secret." : message);
    }
  }
  return (
    <form
      class="card sign-in"
      onSubmit={(event) => {
        event.preventDefault();
        submit(event.currentTarget);
      }}
    >
      <Heading title="Sign in" />
      <label>
        Principal <input name="principal" autocomplete="username" required />
      </label>
      <label>
        Secret <input name="secret" type="password" autocomplete="current-password" required />
      </label>
      <p role="alert" class="problem">
        {problem}
      </p>
      <button type="submit">Sign in</button>
      <p class="quiet">
        If <code>runrig local</code> started this cluster, open the link that it printed.
      </p>
    </form>
  );
}
