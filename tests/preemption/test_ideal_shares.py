"""Debts agree with the cases of YARN's own tests."""

import json
from pathlib import Path

import pytest

from runrig._internal.scheduling.preemption.ideal_shares import ShareNode, ideal_shares

CASES = json.loads(Path(__file__).with_name("yarn_cases.json").read_text())["cases"]


def tree(rows):
    """As in YARN, a queue's guarantee is its weight, and a node reservation is demand met."""
    queues = {}
    for row in rows:
        parent = queues.get(row["path"].rpartition(".")[0])
        inherited = parent is not None and not parent.preemptible
        queue = queues[row["path"]] = ShareNode(
            row["path"],
            row["guaranteed"],
            row["used"],
            limit=row["max"],
            weight=row["guaranteed"] or 1e-6,
            preemptible=not row.get("disable_preemption", inherited),
        )
        if parent:
            parent.children.append(queue)
        for path, ancestor in queues.items():
            if f"{row['path']}.".startswith(f"{path}."):
                ancestor.pending += max(0, row.get("pending", 0) - row.get("reserved", 0))
    return queues


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["id"])
def test_debts_match_exact_water_filling(case):
    queues = tree(case["queues"])
    root = queues["root"]
    shares = ideal_shares(
        root.children, root.guarantee, dead_zone=case["dead_zone"], balance=case["balance"]
    )
    debts = {path: shares[path].debt for path, queue in queues.items() if not queue.children}
    assert debts == pytest.approx(dict.fromkeys(debts, 0) | case["reclaim"], abs=0.02)


def test_guarantees_are_filled_before_weights_count():
    queues = [ShareNode("light", 60, 0, 100, weight=1), ShareNode("heavy", 0, 100, 0, weight=9)]
    shares = ideal_shares(queues, 100, dead_zone=0.1, balance=True)
    assert shares == {"light": (60, 0), "heavy": (pytest.approx(40), pytest.approx(60))}
