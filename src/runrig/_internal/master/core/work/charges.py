"""Keeping usage through a crash: checkpoints of the meter, and charges for the time since.

A checkpoint is one commit, of the time and of the accounts that have changed. An account is stored
with what it holds, so one that stays the same is never written again. A new master charges each up
to the checkpoint's time, and from there on charges what the agents report as they return. So every
second is charged once, also those of the outage.

No task waits for a checkpoint. Agents report a job's task until the queue has stored its end, and
a checkpoint goes into that commit. Other tasks they report for a while after the end, and a
checkpoint follows within a second.
"""

import math
import zlib
from collections.abc import Collection, Mapping
from typing import TypeVar

import msgspec

from runrig._internal.base.logs import Logger
from runrig._internal.master.core.effects import Commit
from runrig._internal.master.core.state import registry
from runrig._internal.master.core.state.agent_registry import AgentRegistry, AgentState
from runrig._internal.master.core.state.context import RETRY_SECONDS, Context
from runrig._internal.master.core.state.registry import Changeset, StoredAccount, StoredSpending
from runrig._internal.scheduling.usage.accounts import Account
from runrig._internal.scheduling.usage.hourly import DAY, DAYS_KEPT, DayKey
from runrig._internal.scheduling.usage.meter import Meter
from runrig._internal.store.interface import StoreError

_GATHER_SECONDS = 1.0  # From the end of some work to the checkpoint that has it.
# Between checkpoints while work only runs. This much is lost if its machine goes down too.
_REFRESH_SECONDS = 30.0
_ACCOUNTS_PER_REFRESH = 100
_SHARDS = 64  # Of the agents that have yet to return, so that each return rewrites little.

_Parts = TypeVar("_Parts")
_log = Logger(__name__)


class Charges:
    """Stores the meter's accounts, restores them, and knows up to when each agent is charged."""

    def __init__(self, context: Context, meter: Meter, agents: AgentRegistry) -> None:
        self._context = context
        self.meter = meter
        self._agents = agents
        self._refresh_at = context.now + _REFRESH_SECONDS
        self._due_at = math.inf
        # By shard, then by id: up to when each agent that has yet to return is charged.
        self._awaited: dict[str, dict[str, float]] = {}
        self._changed_shards: set[str] = set()
        # Writes not known to be durable. Each checkpoint repeats them, as an earlier one may fail.
        self._unconfirmed: Changeset = {}

    # After a restart

    def recover(self, stored: Mapping[str, bytes]) -> None:
        """Restore the meter, which has its policies, once the agents on record are RECOVERED."""
        meter, checkpoint = self.meter, registry.USAGE_CHECKPOINT.read(stored).get("")
        # The first checkpoint is yet to come, so tasks are charged from their start.
        stored_at = 0.0 if checkpoint is None else min(checkpoint, meter.now)
        self._recover_accounts(stored, stored_at)
        self._recover_spendings(stored, stored_at)
        if checkpoint is None:
            self._carry_over(stored)
        shards = registry.UNCHARGED_AGENTS.read(stored)
        earlier = {agent_id: at for shard in shards.values() for agent_id, at in shard.items()}
        for agent_id in self._agents.by_state[AgentState.RECOVERED]:
            since = earlier.get(agent_id, stored_at)
            self._awaited.setdefault(_shard_of(agent_id), {})[agent_id] = since
        self._changed_shards = {*shards, *self._awaited}

    def _recover_accounts(self, stored: Mapping[str, bytes], stored_at: float) -> None:
        meter = self.meter
        for name, encoded in registry.USAGE_DAYS.read_encoded(stored).items():
            if meter.hourly:
                meter.hourly.load(_parsed(name, DayKey), encoded)
        for name, record in registry.USAGE_ACCOUNTS.read(stored).items():
            if not record.held and record.at < meter.now - DAYS_KEPT * DAY:
                self._unconfirmed |= registry.USAGE_ACCOUNTS.delete(name)
                continue
            account = meter.account(*_parsed(name, tuple[str, str]))
            account.at, account.hour = min(record.at, stored_at), record.hour
            account.held.update(record.held)
            account.decayed = record.decayed
            meter.resume(account, stored_at)

    def _recover_spendings(self, stored: Mapping[str, bytes], stored_at: float) -> None:
        meter, shortened = self.meter, set[str]()
        for name, spent in registry.USAGE_SPENT.read(stored).items():
            if spending := meter.spending(*_parsed(name, tuple[str, str | None])):
                if spending.begins_at == spent.begins_at:
                    spending.spent = spent.spent
                elif spent.at > spending.begins_at:  # The period was changed after the checkpoint.
                    shortened.add(spending.role)
                spending.charge(spent.held, spent.at, stored_at)
                meter.review(spending)
            else:
                self._unconfirmed |= registry.USAGE_SPENT.delete(name)
        for role in shortened:
            meter.recount(role)

    def _carry_over(self, stored: Mapping[str, bytes]) -> None:
        """Charge the attempts that the job queue of an earlier release had counted."""
        for hour in registry.read_legacy_usage(stored):
            if (seconds := hour.last - hour.first) > 0:
                usage = dict(zip(("cpus", "mem", "gpus"), hour.allocated, strict=True)) | hour.other
                amounts = {name: amount / seconds for name, amount in usage.items() if amount}
                self.meter.charge(hour.role, hour.user, amounts, hour.first, hour.last)

    def agent_returned(self, agent_id: str) -> float | None:
        """Return since when a registering agent's work has gone uncharged, if it has."""
        if not self._awaited:
            return None
        shard = _shard_of(agent_id)
        if (since := self._awaited.get(shard, {}).pop(agent_id, None)) is not None:
            self._changed_shards.add(shard)
        return since

    # Checkpoints

    def tick(self) -> None:
        """Make a checkpoint if one is due, or if it can share a commit that is made anyway."""
        meter, context = self.meter, self._context
        if meter.hourly is None:
            return
        is_due = context.now >= self._due_at
        if meter.has_news and not is_due:
            is_due = any(commit.writes for commit in context.outbox.commits)
            self._due_at = min(self._due_at, context.now + _GATHER_SECONDS)
        if context.now >= self._refresh_at and (meter.holds or meter.unstored):
            self._refresh_at, is_due = context.now + _REFRESH_SECONDS, True
            meter.catch_up(_ACCOUNTS_PER_REFRESH)
            meter.hourly.merge_old(meter.now, _ACCOUNTS_PER_REFRESH)
        if is_due:
            context.outbox.commits.append(self._checkpoint())

    def next_deadline(self) -> float:
        """Return when `tick` is next due. A refresh needs no tick of its own, since pings come."""
        return self._due_at

    def checkpoint_if_news(self) -> Commit | None:
        """Return a checkpoint if work has ended since the last, or if that is not durable yet."""
        is_needed = self.meter.has_news or self._unconfirmed
        return self._checkpoint() if is_needed and self.meter.hourly else None

    def _checkpoint(self) -> Commit:
        meter, now = self.meter, self.meter.now
        assert meter.hourly
        writes = self._unconfirmed | registry.USAGE_CHECKPOINT.put("", now)
        for key, encoded in meter.hourly.take_changes(now).items():
            writes[registry.USAGE_DAYS.key(_name_of(key))] = encoded
            if encoded:  # The hour has left the account.
                meter.unstored[meter.account(key.role, key.user)] = None
        _add_accounts(writes, meter.unstored)
        self._add_awaited(writes)
        meter.unstored, meter.has_news = {}, False
        self._unconfirmed, self._due_at = writes, math.inf

        def done(failure: str | None) -> None:
            if failure:
                _log.error("Cannot store usage yet: {}", failure)
                self._due_at = min(self._due_at, self._context.now + RETRY_SECONDS)
            else:
                left = self._unconfirmed.items()
                self._unconfirmed = {k: v for k, v in left if writes.get(k, b"") is not v}

        return Commit(writes, done)

    def _add_awaited(self, writes: Changeset) -> None:
        recovered, table = self._agents.by_state[AgentState.RECOVERED], registry.UNCHARGED_AGENTS
        if self._awaited and not recovered:  # Those that are left have been given up.
            self._changed_shards.update(self._awaited)
            self._awaited = {}
        for name in self._changed_shards:
            shard = self._awaited.get(name)
            writes |= table.put(name, shard) if shard else table.delete(name)
        self._changed_shards = set()


def _add_accounts(writes: Changeset, accounts: Collection[Account]) -> None:
    """Add the records of these accounts, and of what is spent of their budgets."""
    for account in accounts:
        stored = StoredAccount(account.at, account.held, account.decayed, account.hour)
        writes |= registry.USAGE_ACCOUNTS.put(_name_of((account.role, account.user)), stored)
    for each in {spending: None for account in accounts for spending in account.spendings}:
        spent = StoredSpending(each.at, each.held, each.begins_at, each.spent)
        writes |= registry.USAGE_SPENT.put(_name_of((each.role, each.user)), spent)


def _name_of(parts: tuple[object, ...]) -> str:
    """Return a record's name. It is JSON, since a user's name may have any character."""
    return msgspec.json.encode(parts).decode()


def _parsed(name: str, parts: type[_Parts]) -> _Parts:
    try:
        return msgspec.json.decode(name, type=parts)
    except ValueError as error:
        raise StoreError(f"the registry's usage record {name!r} is damaged: {error}") from None


def _shard_of(agent_id: str) -> str:
    return str(zlib.crc32(agent_id.encode()) % _SHARDS)
