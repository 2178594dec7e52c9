// Telling the reader that what they see is old, that the master is unwell, or that another leads.

import { useEffect, useRef, useState } from "preact/hooks";
import { type Failure, onMaster, REDIRECTED } from "./api";
import { moment } from "./format";
import { type Live, type Master, refreshAll, useLive } from "./live";

const REDIRECTS_BEFORE_LEAVING = 3; // Behind a load balancer, the next try may find the leader.

export function Connection({ pulse: { data, failure } }: { pulse: Live<Master> }) {
  const [known, setKnown] = useState<string>();
  const redirects = useRef(0);
  const isFailing = Boolean(failure);
  const health = useLive<{ problem: string | null }>(data && !failure ? onMaster("health") : null);

  useEffect(() => setKnown((id) => id ?? data?.id), [data?.id]);
  useEffect(() => (isFailing ? refreshAll : undefined), [isFailing]);
  useEffect(() => {
    redirects.current = failure?.status === REDIRECTED ? redirects.current + 1 : 0;
    if (redirects.current >= REDIRECTS_BEFORE_LEAVING) location.reload(); // That follows it.
  }, [failure]);

  return (
    <div role="status">
      {health.data?.problem && (
        <p class="banner bad">
          <span>
            <strong>{health.data.problem}.</strong> Running tasks go on.
          </span>
        </p>
      )}
      {failure ? (
        <p class="banner bad">
          <span>
            <strong>{headline(failure)}</strong> Trying again.
            {data && ` This is how things stood at ${moment(data.now)}.`}
          </span>
        </p>
      ) : (
        data &&
        known &&
        known !== data.id && (
          <p class="banner warn">
            <span>
              <strong>The master failed over or restarted.</strong> {data.host} has led since{" "}
              {moment(data.started_at)}, and the charts start from then.
            </span>
            <button type="button" onClick={() => setKnown(data.id)}>
              Dismiss
            </button>
          </p>
        )
      )}
    </div>
  );
}

function headline({ status, message }: Failure): string {
  if (status === REDIRECTED) return "Another master has taken over.";
  if (status === 503) return "No master leads at the moment.";
  if (status >= 400 && status < 500) return `${message}.`;
  return "The connection to the master is lost.";
}
