"""The lease under which the tasks of jobs run.

The supervisor pauses them when it runs out, which is before the queue may replace them. A leader's
word renews it. Without that word the agent renews it only where no master can be replacing them.
"""

import math

from runrig._internal.agent.core.checkpoints import Records
from runrig._internal.agent.core.context import Context
from runrig._internal.agent.core.effects import AskMasters, RenewLease
from runrig._internal.agent.core.events import Leadership
from runrig._internal.agent.core.stored_state import LEASE_KEY, LeaseTerms
from runrig._internal.net.link import messages

# Fractions of the lease's length.
_QUIET = 1 / 3  # After this long without a renewal, the agent sees to one itself.
_RETRY = 1 / 10
_TIMEOUT = 1 / 4  # For a master that does not answer.
_LONGEST_TIMEOUT_SECONDS = 5.0


class Lease:
    """The agent's side of the lease. Its terms are checkpointed, and its deadline is not."""

    def __init__(self, context: Context, terms: LeaseTerms | None) -> None:
        self._context = context
        self._terms = terms
        self._renewed_at = -math.inf  # Since the agent started.
        self._asked_masters_at: float | None = None  # While their answer is awaited.
        context.checkpoints.note_restored(self)

    @property
    def is_valid(self) -> bool:
        return bool(self._terms and self._context.timers.now < self._until(self._terms))

    @property
    def masters(self) -> tuple[str, ...]:
        """Those in the election, as the leader last named them. A lone master names none."""
        return self._terms.masters if self._terms else ()

    def records(self) -> Records:
        return {LEASE_KEY: self._terms} if self._terms else {}

    def begin(self) -> None:
        """Begin to seek renewals. The supervisor has reported, so it has paused what was due."""
        if self._terms:
            self._context.timers.after(0, self._seek_renewal)

    def on_renewal(self, renewal: messages.LeaseRenewal) -> None:
        """Take the leader's renewal, and any new terms."""
        terms = LeaseTerms(renewal.lease_seconds, tuple(sorted(renewal.masters)))
        if terms != self._terms:
            self._terms = terms
            self._context.checkpoints.note_change(self)
            self._context.checkpoints.hurry()
        self._renew(terms, renewal.sent_at)
        self._context.timers.at(self._renewed_at + terms.seconds * _QUIET, self._seek_renewal)

    def _until(self, terms: LeaseTerms) -> float:
        return self._renewed_at + terms.seconds

    def _is_lone(self, terms: LeaseTerms) -> bool:
        """Return whether the cluster has only one master, so that no other can take over."""
        return self._context.settings.listed_masters <= 1 and len(terms.masters) <= 1

    def _renew(self, terms: LeaseTerms, since: float) -> None:
        self._renewed_at = max(self._renewed_at, since)
        self._context.emit(RenewLease(self._until(terms)))

    def _may_renew_itself(self) -> bool:
        """Return False once the lease has run out. It then stays so until a leader renews it."""
        return self.is_valid or self._renewed_at == -math.inf

    def _seek_renewal(self) -> None:
        """Ask the leader for a renewal, and meanwhile renew the lease ourselves if that is safe.

        A restarted agent asks even a lone master who leads, lest repeated crashes keep a lease
        alive.
        """
        context, terms = self._context, self._terms
        assert terms
        now = context.timers.now
        context.send(messages.Pong(now))
        context.timers.after(terms.seconds * _RETRY, self._seek_renewal)
        if self.is_valid and self._is_lone(terms):
            self._renew(terms, now)
        elif self._may_renew_itself() and self._asked_masters_at is None:
            self._asked_masters_at = now
            timeout = min(terms.seconds * _TIMEOUT, _LONGEST_TIMEOUT_SECONDS)
            context.emit(AskMasters(terms.masters, timeout))

    def on_masters_answered(self, leadership: Leadership) -> None:
        """Renew the lease, from when they were asked, if no master can be leading."""
        terms, asked_at, self._asked_masters_at = self._terms, self._asked_masters_at, None
        assert terms and asked_at is not None
        nobody_leads = leadership == "vacant" or (leadership == "unknown" and self._is_lone(terms))
        is_fresh = self._context.timers.now < asked_at + terms.seconds
        if nobody_leads and is_fresh and self._may_renew_itself():
            self._renew(terms, asked_at)
