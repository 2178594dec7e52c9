"""Holding frameworks to the members of roles. `scheduling.membership` has the rules.

A framework cannot take a role that does not admit its owner. In a role that it has already, it
stays subscribed so that it can see its tasks out, but it is offered nothing.
"""

from collections.abc import Iterable

from runrig._internal.base.errors import ErrorCode, Refusal
from runrig._internal.base.logs import Logger
from runrig._internal.master.core.state.framework_registry import FrameworkRegistry
from runrig._internal.master.core.state.records import Framework
from runrig._internal.master.core.work.offers import Offers
from runrig._internal.scheduling.allocator import Allocator
from runrig._internal.scheduling.membership import GroupsByUser, Membership

_log = Logger(__name__)


class Members:
    """Owns the master's `Membership`, and tells the allocator which frameworks are admitted."""

    def __init__(self, allocator: Allocator, frameworks: FrameworkRegistry, offers: Offers) -> None:
        self._allocator = allocator
        self._frameworks = frameworks
        self._offers = offers
        self.membership = Membership()

    def check(self, owner: str, roles: Iterable[str]) -> None:
        """Refuse a role that does not admit this user."""
        for role in roles:
            if cause := self.membership.refusal(owner, role):
                raise Refusal(cause, ErrorCode.FORBIDDEN)

    def owners(self) -> set[str]:
        """Return the users whose frameworks need to be admitted."""
        return {each.owner for each in self._frameworks.registered.values() if not each.by_operator}

    def quotas_changed(self) -> None:
        self.membership.set_quotas(self._allocator.ledger.roles.quotas)
        for framework in self._frameworks.registered.values():
            self.review(framework)

    def set_groups(self, found: GroupsByUser) -> None:
        if users := self.membership.set_groups(found):
            for framework in self._frameworks.registered.values():
                if framework.owner in users:
                    self.review(framework)

    def review(self, framework: Framework) -> None:
        """Admit the framework to each of its roles, or bar it and take back its offers there."""
        for role, framework_role in self._allocator.subscribed(framework.id).items():
            owner = None if framework.by_operator else framework.owner
            cause = self.membership.refusal(owner, role) if owner else None
            if framework_role.admitted == (cause is None):
                continue
            self._allocator.set_admitted(framework_role, cause is None)
            if cause and framework.session:
                text = "Framework {framework_id} starts nothing more: {}"
                _log.warning(text, cause, framework_id=framework.id)
                for offer in list(framework_role.offers):
                    self._offers.rescind(offer)
