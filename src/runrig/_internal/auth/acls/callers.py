"""Deciding. The first rule that matches both the principal and the object settles the matter."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from runrig._internal.auth.acls.actions import INDIVISIBLE, OBJECT_FIELD, Action
from runrig._internal.base.errors import ErrorCode, Refusal

QUEUE_PRINCIPAL = "runrig-queue"  # Acts for users whose own rights were checked; no rule binds it.

# What a local user may do although it is about nothing of their own.
_FOR_LOCAL_USERS: frozenset[Action] = frozenset(
    {
        "register_frameworks",
        "view_roles",
        "get_quotas",
        "get_maintenance_schedules",
        "get_maintenance_statuses",
        "get_endpoints",
    }
)


class Entity(NamedTuple):
    type: Literal["SOME", "ANY", "NONE", "SELF"]
    values: frozenset[str] = frozenset()

    def matches(self, value: str | None, principal: str | None) -> bool:
        """None stands for an anonymous caller, or for every object at once."""
        if self.type in ("ANY", "NONE"):
            return True
        if value is None:
            return False
        return value == principal if self.type == "SELF" else value in self.values

    def has_ancestor_of(self, role: str) -> bool:
        while role := role.rpartition("/")[0]:
            if f"{role}/%" in self.values:
                return True
        return False


class Rule(NamedTuple):
    principals: Entity
    objects: Entity


@dataclass(frozen=True)
class Acls:
    rules: Mapping[Action, tuple[Rule, ...]] = field(default_factory=dict)
    permissive: bool = True
    ignored: tuple[str, ...] = ()  # Actions in the file that Runrig never performs.

    def caller(self, principal: str | None) -> "Caller":
        if principal == QUEUE_PRINCIPAL:
            return Caller(principal, Acls(), is_operator=True)
        named = self.verdict(principal, "teardown_frameworks", None)
        if named is None:  # Without authentication there are no owners to tell apart.
            named = principal is None and self.permissive
        return Caller(principal, self, is_operator=named)

    def local_user(self, name: str | None) -> "Caller":
        """An ordinary user whom the kernel named, or with None could not name."""
        return Caller(name, self, own_only=True, is_local=True)

    def allows(self, principal: str | None, action: Action, target: str | None = None) -> bool:
        verdict = self.verdict(principal, action, target) if action in self.rules else None
        return (self.permissive if verdict is None else verdict) or principal == QUEUE_PRINCIPAL

    def verdict(self, principal: str | None, action: Action, target: str | None) -> bool | None:
        """None if no rule matches."""
        role = target if OBJECT_FIELD[action] == "roles" else None
        for principals, objects in self.rules.get(action, ()):
            if principals.matches(principal, principal) and (
                objects.matches(target, principal) or (role and objects.has_ancestor_of(role))
            ):
                return "NONE" not in (principals.type, objects.type)
        return None

    def allows_all(self, principal: str | None, action: Action) -> bool:
        """Whether no object could be refused, so that a reader needs no filter."""
        if principal == QUEUE_PRINCIPAL:
            return True
        for principals, objects in self.rules.get(action, ()):
            if principals.matches(principal, principal):
                if "NONE" in (principals.type, objects.type):
                    return False
                if objects.type == "ANY":
                    return True
        return self.permissive


@dataclass(frozen=True, slots=True)
class Caller:
    """Who sent a request. `principal` is None where nothing is authenticated.

    An operator is one whom a rule allows to tear down anyone's frameworks. With `own_only`, the
    caller reaches nothing but what runs as the user of their own name. An executor has the id of
    its `container`, and no right beyond what is nested in that.

    With `is_local`, `principal` is a Unix user who showed no credentials. They are confined to
    their own, and the ACLs apply on top, as to an anonymous caller.
    """

    principal: str | None
    acls: Acls
    is_operator: bool = False
    own_only: bool = False
    container: str | None = None
    is_local: bool = False

    @property
    def authenticated(self) -> str | None:
        """The principal that the ACLs know the caller as."""
        return None if self.is_local else self.principal

    def may(self, action: Action, target: str | None = None) -> bool:
        """`target` is a role, a user, a principal or a path, as the action has it."""
        return self._reaches(action, target) and self.acls.allows(
            self.authenticated, action, target
        )

    def _reaches(self, action: Action, target: str | None) -> bool:
        if not self.own_only or (self.is_local and action in _FOR_LOCAL_USERS):
            return True
        if action == "get_endpoints":
            return target == "/metrics/snapshot"
        is_of_a_user = OBJECT_FIELD[action] == "users" and action not in INDIVISIBLE
        return is_of_a_user and target is not None and target == self.principal

    def may_all(self, action: Action) -> bool:
        return self._reaches(action, None) and self.acls.allows_all(self.authenticated, action)

    def may_some(self, action: Action) -> bool:
        """Whether a rule allows it for at least one object."""
        rules = self.acls.rules.get(action, ())
        targets = (
            value for rule in rules for value in (None, self.principal, *rule.objects.values)
        )
        return any(self.may(action, target) for target in targets)

    def require_in(self, root_container: str, action: Action, user: str | None) -> None:
        """For a call about a container that is, or is nested in, `root_container`."""
        if root_container != self.container:
            self.require(action, user)

    def require(self, action: Action, target: str | None = None) -> None:
        if not self.may(action, target):
            who = "An anonymous caller" if self.principal is None else repr(self.principal[:100])
            what = "" if target is None or action in INDIVISIBLE else f" for {target[:100]!r}"
            if self.is_local and not self._reaches(action, target):
                raise self.lacking_trust(f"{action}{what}")
            raise Refusal(
                f"{who} is not authorized: the ACLs refuse {action}{what}", ErrorCode.FORBIDDEN
            )

    def lacking_trust(self, deed: str) -> Refusal:
        """The refusal of what a local user may not do."""
        who = f"The local user {self.principal!r}" if self.principal else "An unknown local user"
        return Refusal(
            f"{who} is not authorized: only root and the server's own user may {deed},"
            " unless it authenticates its callers or has --insecure",
            ErrorCode.FORBIDDEN,
        )


ANYONE = Acls().caller(None)
NOBODY = Acls(permissive=False).caller(None)
