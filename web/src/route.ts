// Every view has an address after the "#", so the page works under any path prefix.

import { useEffect, useState } from "preact/hooks";

export type Query = Record<string, string | number | null | undefined>;

export interface Route {
  parts: string[];
  query: Record<string, string>;
}

export function withQuery(path: string, query: Query = {}): string {
  const given = Object.entries(query).filter(([, value]) => value != null && value !== "");
  const text = new URLSearchParams(given.map(([key, value]) => [key, String(value)])).toString();
  return text ? `${path}?${text}` : path;
}

export function link(parts: (string | number)[], query?: Query): string {
  return withQuery(`#/${parts.map(encodeURIComponent).join("/")}`, query);
}

/** The present view's address, with some of its query changed. */
export function here(changes: Query): string {
  const { parts, query } = currentRoute();
  return link(parts, { ...query, ...changes });
}

export function currentRoute(): Route {
  const [path = "", ...query] = location.hash.slice(1).split("?");
  return {
    parts: path.split("/").filter(Boolean).map(decoded),
    query: Object.fromEntries(new URLSearchParams(query.join("?"))),
  };
}

function decoded(part: string): string {
  try {
    return decodeURIComponent(part);
  } catch {
    return part;
  }
}

export function useRoute(): Route {
  const [route, setRoute] = useState(currentRoute);
  useEffect(() => {
    const update = () => setRoute(currentRoute());
    addEventListener("hashchange", update);
    update();
    return () => removeEventListener("hashchange", update);
  }, []);
  return route;
}
