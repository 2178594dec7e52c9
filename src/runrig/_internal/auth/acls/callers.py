"""Deciding what a caller may do.

An action has a list of rules, and the first that matches both the principal and the object settles
the matter. If none does, `permissive` decides.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from runrig._internal.auth.acls.actions import INDIVISIBLE, NEEDS_A_RULE, OBJECT_FIELD, Action
from runrig._internal.base.errors import ErrorCode, Refusal

QUEUE_PRINCIPAL = "runrig-queue"  # Acts for users whose own rights were checked; no rule binds it.

# What a local user or a task may do although it is about nothing of their own.
_NOT_OWNED: frozenset[Action] = frozenset(
    {
        "register_frameworks",
        "view_roles",
        "view_queue",
        "get_quotas",
        "get_maintenance_schedules",
        "get_maintenance_statuses",
        "get_endpoints",
    }
)


@dataclass(frozen=True, slots=True)
class Users:
    """A set of users: the `named` ones, or with `all_but` everyone else."""

    named: frozenset[str] = frozenset()
    all_but: bool = False

    def __contains__(self, user: object) -> bool:
        return (user in self.named) != self.all_but

    def __bool__(self) -> bool:
        return self.all_but or bool(self.named)


class Entity(NamedTuple):
    """One side of a rule: the principals, or the objects, that it matches."""

    type: Literal["SOME", "ANY", "NONE", "SELF"]
    values: frozenset[str] = frozenset()

    def matches(self, value: str | None, principal: str | None) -> bool:
        """Return whether it matches. None stands for an anonymous caller, or for all objects."""
        if self.type in ("ANY", "NONE"):
            return True
        if value is None:
            return False
        return value == principal if self.type == "SELF" else value in self.values

    def has_ancestor_of(self, role: str) -> bool:
        """Return whether it lists `PARENT/%` for a role above this one."""
        while role := role.rpartition("/")[0]:
            if f"{role}/%" in self.values:
                return True
        return False


class Rule(NamedTuple):
    """One ACL entry. It refuses what it matches if either side is NONE, and else allows it."""

    principals: Entity
    objects: Entity


@dataclass(frozen=True)
class Acls:
    """The rules of `--acls`, by action."""

    rules: Mapping[Action, tuple[Rule, ...]] = field(default_factory=dict)
    permissive: bool = True
    ignored: tuple[str, ...] = ()  # Actions in the file that Runrig never performs.

    def caller(self, principal: str | None) -> "Caller":
        """Return the caller for an authenticated principal, or with None an anonymous one."""
        if principal == QUEUE_PRINCIPAL:
            return Caller(principal, Acls(), is_operator=True)
        named = self.decision(principal, "teardown_frameworks", None)
        if named is None:  # Without authentication there are no owners to tell apart.
            named = principal is None and self.permissive
        return Caller(principal, self, is_operator=named)

    def local_user(self, name: str | None) -> "Caller":
        """Return the caller for an ordinary Unix user, or with None one whom the kernel hides."""
        return Caller(name, self, own_only=True, is_local=True)

    def allows(self, principal: str | None, action: Action, target: str | None = None) -> bool:
        decided = self.decision(principal, action, target) if action in self.rules else None
        allowed = self._allows_without_a_rule(action) if decided is None else decided
        return allowed or principal == QUEUE_PRINCIPAL

    def decision(self, principal: str | None, action: Action, target: str | None) -> bool | None:
        """Return whether the first rule that matches allows the action, or None if none matches."""
        role = target if OBJECT_FIELD[action] == "roles" else None
        for principals, objects in self.rules.get(action, ()):
            if principals.matches(principal, principal) and (
                objects.matches(target, principal) or (role and objects.has_ancestor_of(role))
            ):
                return "NONE" not in (principals.type, objects.type)
        return None

    def allows_all(self, principal: str | None, action: Action) -> bool:
        """Return whether no object could be refused, so that a reader needs no filter."""
        if principal == QUEUE_PRINCIPAL:
            return True
        for principals, objects in self.rules.get(action, ()):
            if principals.matches(principal, principal):
                if "NONE" in (principals.type, objects.type):
                    return False
                if objects.type == "ANY":
                    return True
        return self._allows_without_a_rule(action)

    def _allows_without_a_rule(self, action: Action) -> bool:
        return self.permissive and action not in NEEDS_A_RULE


@dataclass(frozen=True, slots=True)
class Caller:
    """Who sent a request. `principal` is None where nothing is authenticated.

    An operator is one whom a rule allows to tear down anyone's frameworks. With `own_only`, the
    caller reaches nothing but what runs as the user of their own name. An executor has the id of
    its `container`, and no right beyond what is nested in that.

    With `is_local`, `principal` is a Unix user who showed no credentials. They are confined to
    their own, and the ACLs apply on top, as to an anonymous caller.

    With `task`, it is that attempt of a job's task, and `principal` is the job's owner. It is
    confined to their own as well, whatever rights the owner has.
    """

    principal: str | None
    acls: Acls
    is_operator: bool = False
    own_only: bool = False
    container: str | None = None
    is_local: bool = False
    task: str | None = None

    @property
    def authenticated(self) -> str | None:
        """The principal that the ACLs know the caller as."""
        return None if self.is_local else self.principal

    def may(self, action: Action, target: str | None = None) -> bool:
        """Return whether the action is allowed on `target`: a role, user, principal or path."""
        return self._reaches(action, target) and self.acls.allows(
            self.authenticated, action, target
        )

    def _reaches(self, action: Action, target: str | None) -> bool:
        """Return whether `own_only` leaves the target within the caller's reach."""
        if not self.own_only or ((self.is_local or self.task) and action in _NOT_OWNED):
            return True
        if action == "get_endpoints":
            return target == "/metrics/snapshot"
        is_of_a_user = OBJECT_FIELD[action] == "users" and action not in INDIVISIBLE
        return is_of_a_user and target is not None and target == self.principal

    def may_all(self, action: Action) -> bool:
        """Return whether the action is allowed on every object."""
        return self._reaches(action, None) and self.acls.allows_all(self.authenticated, action)

    def may_some(self, action: Action) -> bool:
        """Return whether a rule allows the action on at least one object."""
        rules = self.acls.rules.get(action, ())
        targets = (
            value for rule in rules for value in (None, self.principal, *rule.objects.values)
        )
        return any(self.may(action, target) for target in targets)

    def others_kept_from(self, *actions: Action) -> Users:
        """Return the other users on whom the caller is allowed none of these actions."""
        if any(map(self.may_all, actions)):
            return Users()

        def is_kept(user: str | None) -> bool:
            is_own = user is not None and user == self.principal
            return not (is_own or any(self.may(action, user) for action in actions))

        # The rules treat alike all the users whom they do not name.
        rules = (rule for action in actions for rule in self.acls.rules.get(action, ()))
        named = {user for rule in rules for user in rule.objects.values}
        named.update(filter(None, [self.principal]))
        keeps_the_rest = is_kept(None)
        exceptions = (user for user in named if is_kept(user) != keeps_the_rest)
        return Users(frozenset(exceptions), all_but=keeps_the_rest)

    def require_in(self, root_container: str, action: Action, user: str | None) -> None:
        """As `require`, but the executor of `root_container` may act on what is nested in it."""
        if root_container != self.container:
            self.require(action, user)

    def require(self, action: Action, target: str | None = None) -> None:
        """Raise Refusal unless the action is allowed on `target`."""
        if not self.may(action, target):
            who = "An anonymous caller" if self.principal is None else repr(self.principal[:100])
            what = "" if target is None or action in INDIVISIBLE else f" for {target[:100]!r}"
            if (self.is_local or self.task) and not self._reaches(action, target):
                raise self.lacking_trust(f"{action}{what}")
            raise Refusal(
                f"{who} is not authorized: the ACLs refuse {action}{what}", ErrorCode.FORBIDDEN
            )

    def lacking_trust(self, deed: str) -> Refusal:
        """Return the refusal of something that a local user or a task may not do."""
        if self.task:
            return Refusal(
                f"The token of task {self.task} is not authorized to {deed}: it is only for the"
                f" jobs of {self.principal!r}",
                ErrorCode.FORBIDDEN,
            )
        who = f"The local user {self.principal!r}" if self.principal else "An unknown local user"
        return Refusal(
            f"{who} is not authorized: only root and the server's own user may {deed},"
            " unless it authenticates its callers or has --insecure",
            ErrorCode.FORBIDDEN,
        )


ANYONE = Acls().caller(None)
NOBODY = Acls(permissive=False).caller(None)
