"""The role tree, with each role's accounts against its quota."""

from runrig._internal.master.api import standing
from runrig._internal.master.page.lending import Loans
from runrig._internal.master.page.reading import Reading
from runrig._internal.resources.quantities import to_numbers
from runrig._internal.scheduling.roles import Role
from runrig._internal.server.api.documents import Document


async def listing(reading: Reading) -> Document:
    cluster, search = reading.cluster, reading.search
    tree, waiting = cluster.ledger.roles, standing.waiting_by_role(cluster)
    loans = Loans(tree, standing.resource_names(cluster))

    def row(role: Role) -> Document:
        amounts = {
            "offered": role.offered,
            "allocated": role.allocated,
            "reserved": role.reserved,
            "consumed": role.consumed,
            "guarantees": role.guarantees,
            "limits": role.limits,
            "lent": loans.lent[role],
            "borrowed": loans.borrowed[role],
        }
        return {
            "name": role.name,
            "weight": role.weight,
            "preemptible": role.preemptible,
            "waiting": waiting[role].units if role in waiting else 0,
            **{account: to_numbers(each) for account, each in amounts.items()},
        }

    found = [role for name, role in tree.by_name.items() if search in name.lower()]
    shown = [role for role in found if reading.view.role(role.name)]
    shown.sort(key=lambda role: role.name.replace("/", "\0"))  # Children follow their parent.
    return reading.page(shown, row)
