// Requests to the master. Every path is relative, so a proxy's prefix is kept.

import { type Query, withQuery } from "./route";

const TOKEN = "runrig-token";
const TIMEOUT_MS = 10_000;
export const NO_ANSWER = 0;
export const REDIRECTED = 307;
export const BAD_REQUEST = 400;

export class Failure extends Error {
  constructor(
    readonly status: number,
    message: string,
  ) {
    super(message);
  }
}

export const hasToken = () => sessionStorage.getItem(TOKEN) !== null;

/** Keeps the #token=... of the link that `runrig local` prints, and takes it out of the history. */
export function takeTokenFromAddress(): boolean {
  const token = new URLSearchParams(location.hash.slice(1)).get("token");
  if (token) {
    sessionStorage.setItem(TOKEN, token);
    history.replaceState(null, "", "#/");
  }
  return Boolean(token);
}

export async function signIn(principal: string, secret: string): Promise<void> {
  const bytes = new TextEncoder().encode(`${principal}:${secret}`);
  const headers = { Authorization: `Basic ${btoa(String.fromCharCode(...bytes))}` };
  const answer = await send("sign-in", { method: "POST", headers });
  sessionStorage.setItem(TOKEN, (await answer.json()).token);
}

export function signOut(): void {
  sessionStorage.removeItem(TOKEN);
  location.reload();
}

export async function send(path: string, options: RequestInit = {}): Promise<Response> {
  const token = sessionStorage.getItem(TOKEN);
  const answer = await fetch(path, {
    signal: AbortSignal.timeout(TIMEOUT_MS),
    redirect: "manual",
    cache: "no-store",
    ...options,
    headers: {
      "X-Requested-With": "runrig", // So that a 401 raises no prompt of the browser's own.
      ...(token ? { Authorization: `Bearer ${token}` } : {}),
      ...options.headers,
    },
  }).catch(() => {
    throw new Failure(NO_ANSWER, "The master does not answer");
  });
  if (answer.type === "opaqueredirect") throw new Failure(REDIRECTED, "Another master leads now");
  if (!answer.ok) throw new Failure(answer.status, (await answer.text()).slice(0, 500).trim());
  return answer;
}

export async function get<T>(path: string): Promise<T> {
  return (await send(path)).json();
}

export async function post(path: string, body: object): Promise<void> {
  const headers = { "Content-Type": "application/json" };
  await send(path, { method: "POST", headers, body: JSON.stringify(body) });
}

export const onMaster = (view: string, query?: Query) => withQuery(`ui/api/${view}`, query);

export const onAgent = (agent: string, path: string, query?: Query) =>
  withQuery(`agents/${encodeURIComponent(agent)}/${path}`, query);
