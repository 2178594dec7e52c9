"""The meter: charges what is allocated to its role and user, for as long as it is held.

Its accounts outlive the role tree's nodes, and so go by name.
"""

import itertools
import math
from collections import deque
from collections.abc import Callable, Collection, Iterator, Mapping

import msgspec

from runrig._internal.base.deadlines import Deadlines
from runrig._internal.resources import Quantities, quantities
from runrig._internal.resources.names import is_within, lineage_of
from runrig._internal.scheduling.policy import Policy
from runrig._internal.scheduling.usage.accounts import Account
from runrig._internal.scheduling.usage.budgets import Spending, SpentBudget, Usage
from runrig._internal.scheduling.usage.hourly import Hour, HourlyUsage, Owner, add_usage, hours_of

DEFAULT_HALF_LIFE = 7 * 86400.0

_Change = Callable[[Quantities, Quantities], None]  # `quantities.add` or `quantities.subtract`.


class Meter:
    """The usage of every role and user. Its owner keeps its clock, with `set_time`."""

    def __init__(self, half_life: float = DEFAULT_HALF_LIFE) -> None:
        self.half_life = half_life
        # The seconds that holding something for ever adds up to. It is 0 if the past is ignored.
        self.mean_life = half_life / math.log(2)
        self.now = 0.0
        self.spent: dict[tuple[str, str | None], SpentBudget] = {}  # By its role and user.
        self.spent_version = 0  # Rises whenever `spent` changes.
        self.hourly: HourlyUsage | None = None  # Set before the first charge, by one who stores it.
        self.holds = 0  # How many have not been released.
        # Whoever stores the accounts resets these two: which have changed, and whether the change
        # is urgent, as a task's end is, since its agent will soon forget the task.
        self.unstored: dict[Account, None] = {}
        self.has_news = False
        # With their sub-roles. Few are ever asked for, so each is kept up only from then on.
        self._held_by_role: dict[str, Quantities] = {}
        self._by_role: dict[str, dict[str, Account]] = {}
        # By role, and by user or None for all: the accounts in that role and its sub-roles.
        self._within_role: dict[tuple[str, str | None], list[Account]] = {}
        self._in_turn: deque[Account] = deque()  # All, for `catch_up`.
        self._policies: dict[str, Policy] = {}  # Of the roles that have a budget.
        self._spendings: dict[str, dict[str | None, Spending]] = {}  # By role, then by user.
        self._reviews: Deadlines[Spending] = Deadlines()

    # Events

    def set_time(self, now: float) -> None:
        """Move the clock forward. Budgets are spent, and turn, at once."""
        if now > self.now:
            self.now = now
            if self._policies:
                for spending in list(self._reviews.pop_due(now)):
                    self.review(spending)

    def next_deadline(self) -> float:
        """Return when a budget may next be spent or turn, if nothing is held or released first."""
        return self._reviews.earliest()

    def hold(self, role: str, user: str, amounts: Quantities) -> None:
        """Begin to charge `amounts`, which have just been allocated."""
        account = self.account(role, user)
        if account.at != self.now:
            account.accrue(self.now, self.mean_life)
        quantities.add_to_each(account.sums, amounts)
        if account.spendings:
            self._change_spendings(account, amounts, quantities.add)
        self.unstored[account] = None
        self.holds += 1

    def release(self, role: str, user: str, amounts: Quantities) -> None:
        """Undo `hold`."""
        account = self._by_role[role][user]
        if account.at != self.now:
            account.accrue(self.now, self.mean_life)
        quantities.subtract_from_each(account.sums, amounts)
        if account.spendings:
            self._change_spendings(account, amounts, quantities.subtract)
        self.unstored[account] = None
        self.holds -= 1
        self.has_news = True

    def charge(
        self, role: str, user: str, amounts: Mapping[str, float], start: float, end: float
    ) -> None:
        """Charge what was held between two times in the past, while this meter did not know."""
        now, life = self.now, self.mean_life
        if (end := min(end, now)) <= start:
            return
        account = self.account(role, user)
        account.accrue(now, life)
        if life:
            weight = -math.expm1((start - end) / life) * math.exp((end - now) / life) * life
            add_usage(account.decayed, amounts, weight)
        account.record(amounts, start, end)
        for spending in account.spendings:
            spending.accrue(now)
            spending.charge(amounts, start, end)
            self.review(spending)
        self.unstored[account] = None
        self.has_news = True

    def resume(self, account: Account, stored_at: float) -> None:
        """Take up an account as it was stored. What it held then, it held until `stored_at`."""
        account.accrue(stored_at, self.mean_life)
        if account.held:
            account.held.clear()
            self.unstored[account] = None
        if not self.mean_life:
            account.decayed = {}
        account.accrue(self.now, self.mean_life)

    def catch_up(self, most: int) -> None:
        """Charge a few accounts in turn, so that no reader has weeks of hours to enter at once."""
        for _ in range(min(most, len(self._in_turn))):
            self._in_turn[0].accrue(self.now, self.mean_life)
            self._in_turn.rotate(-1)

    def add_use(self, role: str, user: str, used: Usage) -> None:
        """Record what tasks really used. It is only reported, and counts in no share or budget."""
        account = self.account(role, user)
        account.enter(Hour(self.now, self.now, {}, dict(used)))
        self.unstored[account] = None

    def set_policy(self, role: str, policy: Policy) -> None:
        """Take the role's budgets from its policy. What is spent in the period stays spent."""
        earlier = self._spendings.pop(role, {})
        if not (earlier or policy.has_budget):
            return
        for user, spending in earlier.items():
            spending.accrue(self.now)
            self._reviews.cancel(spending)
            self._set_spent((role, user), None)
        self._policies.pop(role, None)
        if policy.has_budget:
            self._policies[role] = policy
            self._spending(role, None)
        for name, accounts in self._by_role.items():
            for account in accounts.values() if is_within(name, role) else ():
                self._link(account)
                self.unstored[account] = None
                for spending in account.spendings:
                    if spending.role == role:
                        quantities.add(spending.held, account.held)
        if not (spendings := self._spendings.get(role)):
            return
        begins_at = spendings[None].begins_at
        if earlier and earlier[None].begins_at == begins_at:
            for user, spending in earlier.items():
                spendings[user].spent = spending.spent
        elif earlier:  # A shorter period began some time ago.
            self.recount(role)
        for spending in spendings.values():
            self.review(spending)
        self.has_news |= bool(earlier)

    # Questions

    def held(self, role: str, user: str | None = None) -> Quantities:
        """Return what the role, or one user, holds in it and its sub-roles. Do not change it."""
        if user is None:
            if role not in self._held_by_role and (accounts := self._within_role.get((role, None))):
                self._held_by_role[role] = quantities.total(*(each.held for each in accounts))
                for each in accounts:
                    each.sums.append(self._held_by_role[role])
            return self._held_by_role.get(role, {})
        parts = [account.held for account in self._within_role.get((role, user), ())]
        return parts[0] if len(parts) == 1 else quantities.total(*parts)

    def decayed(self, role: str, user: str | None = None) -> Usage:
        """Return the decayed usage of the role, or one user, in it and its sub-roles.

        Over `mean_life`, it is the amount held on average.
        """
        usage: Usage = {}
        for account in self._within_role.get((role, user), ()):
            account.accrue(self.now, self.mean_life)
            add_usage(usage, account.decayed)
        return usage

    def roles(self) -> Collection[str]:
        """Return the roles that have usage, of their own or beneath them."""
        return [role for role, user in self._within_role if user is None]

    def accounts(self) -> Collection[Account]:
        return self._in_turn

    def users(self, role: str) -> Mapping[str, Account]:
        """Return the accounts of the users that have usage in that very role."""
        return self._by_role.get(role, {})

    def spent_budget(self, role: str, user: str | None) -> SpentBudget | None:
        """Return a spent budget that binds the user in the role: the last to turn, of several."""
        return binding_budget(self.spent, role, user) if self.spent else None

    def spendings(self) -> Mapping[str, Mapping[str | None, Spending]]:
        """Return what is spent under each role that has a budget: by user, and in all as None."""
        return self._spendings

    def spending(self, role: str, user: str | None) -> Spending | None:
        return self._spendings.get(role, {}).get(user)

    def days(self, since: float, until: float) -> Iterator[tuple[Owner, bytes]]:
        """Return the records that may have hours between two times, as they are at this moment."""
        latest: dict[Owner, bytes] = {}
        for accounts in self._by_role.values():
            for account in accounts.values():
                account.accrue(self.now, self.mean_life)
                if account.hour and account.hour.last >= since:
                    latest[account.role, account.user] = msgspec.json.encode([account.hour])
        earlier = self.hourly.days(since, until) if self.hourly else ()
        return itertools.chain.from_iterable(each.items() for each in (*earlier, latest))

    # Accounts

    def account(self, role: str, user: str) -> Account:
        """Return the user's account in that very role, opening one if need be."""
        accounts = self._by_role.get(role)
        if accounts and (account := accounts.get(user)):
            return account
        account = Account(role, user, self.hourly, self.now)
        for name in lineage_of(role):
            if name in self._held_by_role:
                account.sums.append(self._held_by_role[name])
            for whose in (user, None):
                self._within_role.setdefault((name, whose), []).append(account)
        self._by_role.setdefault(role, {})[user] = account
        self._in_turn.append(account)
        self._link(account)
        return account

    # Budgets

    def _change_spendings(self, account: Account, amounts: Quantities, change: _Change) -> None:
        for spending in account.spendings:
            spending.accrue(self.now)
            change(spending.held, amounts)
            self.review(spending)

    def _link(self, account: Account) -> None:
        account.spendings = tuple(
            self._spending(role, user)
            for role in lineage_of(account.role)
            if role in self._policies
            for user in (None, account.user)
        )

    def _spending(self, role: str, user: str | None) -> Spending:
        by_user = self._spendings.setdefault(role, {})
        if user not in by_user:
            by_user[user] = Spending(role, user, self._policies[role], self.now)
        return by_user[user]

    def recount(self, role: str) -> None:
        """Work out from the hourly sums what the role and each user have spent in this period."""
        spendings = self._spendings[role]
        for spending in spendings.values():
            spending.accrue(self.now)
            spending.spent = {}
        since = spendings[None].begins_at
        for (name, user), day in self.days(since, self.now):
            for whose in (None, user) if is_within(name, role) else ():
                total = Hour(0, 0, self._spending(role, whose).spent)
                for hour in hours_of(day):
                    total.add(hour, since, self.now)
        for spending in spendings.values():
            self.review(spending)

    def review(self, spending: Spending) -> None:
        """Find whether a budget is spent, and when to look again."""
        spent, next_change = spending.review(self.now)
        self._set_spent((spending.role, spending.user), spent)
        if next_change < math.inf:
            self._reviews.set(spending, next_change)
        else:
            self._reviews.cancel(spending)

    def _set_spent(self, key: tuple[str, str | None], spent: SpentBudget | None) -> None:
        if self.spent.get(key) != spent:
            self.spent_version += 1
            if spent:
                self.spent[key] = spent
            else:
                del self.spent[key]


def binding_budget(
    spent: Mapping[tuple[str, str | None], SpentBudget], role: str, user: str | None
) -> SpentBudget | None:
    """Return the one of `Meter.spent`, or of a copy, that binds the user in the role longest."""
    found = (spent.get((name, whose)) for name in lineage_of(role) for whose in (None, user))
    return max(filter(None, found), key=lambda budget: budget.turns_at, default=None)
