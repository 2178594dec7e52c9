"""The lease under which the tasks of jobs run.

The supervisor pauses them when it runs out, which is before the queue may replace them. A leader's
word renews it. Without that word the agent renews it only where no master can be replacing them.
"""

from __future__ import annotations

import functools
import math
from typing import TYPE_CHECKING

from runrig._internal.agent.core.checkpoints import Records
from runrig._internal.agent.core.effects import AskMasters, RenewLease
from runrig._internal.agent.core.events import Leadership
from runrig._internal.agent.core.stored_state import LEASE_KEY, LeaseTerms
from runrig._internal.net.link import messages

if TYPE_CHECKING:
    from runrig._internal.agent.core.context import Context

# Parts of the lease's length.
_QUIET = 1 / 3  # After this long without a renewal, the agent sees to one itself.
_RETRY = 1 / 10
_PATIENCE = 1 / 4  # With a master that does not answer.
_LONGEST_PATIENCE_SECONDS = 5.0


class Lease:
    def __init__(self, context: Context, terms: LeaseTerms | None) -> None:
        self._context = context
        self._terms = terms
        self._renewed_at = -math.inf  # Since the agent started.
        self._is_asking = False
        context.checkpoints.note_restored(self)

    @property
    def is_valid(self) -> bool:
        return bool(self._terms and self._context.timers.now < self._until(self._terms))

    def records(self) -> Records:
        return {LEASE_KEY: self._terms} if self._terms else {}

    def begin(self) -> None:
        """The supervisor has told what it has, so it has paused what was due meanwhile."""
        if self._terms:
            self._context.timers.after(0, self._look)

    def on_heard(self, heard: messages.Heard) -> None:
        terms = LeaseTerms(heard.lease_seconds, tuple(sorted(heard.masters)))
        if terms != self._terms:
            self._terms = terms
            self._context.checkpoints.note_change(self)
            self._context.checkpoints.hurry()
        self._renew(terms, heard.sent_at)
        self._context.timers.at(self._renewed_at + terms.seconds * _QUIET, self._look)

    def _until(self, terms: LeaseTerms) -> float:
        return self._renewed_at + terms.seconds

    def _is_lone(self, terms: LeaseTerms) -> bool:
        return self._context.settings.listed_masters <= 1 and len(terms.masters) <= 1

    def _renew(self, terms: LeaseTerms, since: float) -> None:
        self._renewed_at = max(self._renewed_at, since)
        self._context.emit(RenewLease(self._until(terms)))

    def _may_renew_itself(self) -> bool:
        """What has run out stays so until a leader speaks."""
        return self.is_valid or self._renewed_at == -math.inf

    def _look(self) -> None:
        """A restarted agent asks even a lone master, lest repeated crashes keep a lease alive."""
        context, terms = self._context, self._terms
        assert terms
        now = context.timers.now
        context.send(messages.Pong(now))
        context.timers.after(terms.seconds * _RETRY, self._look)
        if self.is_valid and self._is_lone(terms):
            self._renew(terms, now)
        elif self._may_renew_itself() and not self._is_asking:
            self._is_asking = True
            patience = min(terms.seconds * _PATIENCE, _LONGEST_PATIENCE_SECONDS)
            then = functools.partial(self._on_answer, now)
            context.emit(AskMasters(terms.masters, patience, then))

    def _on_answer(self, asked_at: float, leadership: Leadership) -> None:
        terms, self._is_asking = self._terms, False
        assert terms
        nobody_leads = leadership == "vacant" or (leadership == "unknown" and self._is_lone(terms))
        is_fresh = self._context.timers.now < asked_at + terms.seconds
        if nobody_leads and is_fresh and self._may_renew_itself():
            self._renew(terms, asked_at)
