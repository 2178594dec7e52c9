"""UNSUPPRESS and CLEAR_FILTER each do one half of REVIVE."""

import pytest

from tests.support.builders import ident
from tests.support.waiting import FOREVER


def applied(framework, kind, **body):
    response = framework.call(kind, **body)
    assert (response.status, response.body) == (200, b""), response


def filtered_and_suppressed(framework):
    offer = framework.offer(cpus=4)
    framework.send("SUPPRESS")
    framework.decline(offer, refuse=FOREVER)
    framework.expect_no_offer()


def test_unsuppress_resumes_offers(cluster):
    framework = cluster.start().framework()
    offer = framework.offer(cpus=4)
    framework.send("SUPPRESS")
    framework.decline(offer)
    framework.expect_no_offer()
    applied(framework, "UNSUPPRESS")
    assert framework.offer(cpus=4)


def test_unsuppress_keeps_filters_however_often_it_is_sent(cluster, framework):
    filtered_and_suppressed(framework)
    second = cluster.start_agent()
    for _ in range(3):
        applied(framework, "UNSUPPRESS")
    assert framework.offer(agent=second)
    framework.expect_no_offer(agent=cluster.agent)


def test_clear_filter_brings_declined_resources_back(framework):
    framework.decline(framework.offer(cpus=4), refuse=FOREVER)
    framework.expect_no_offer()
    applied(framework, "CLEAR_FILTER")
    assert framework.offer(cpus=4)


def test_clear_filter_leaves_the_framework_suppressed(framework):
    filtered_and_suppressed(framework)
    applied(framework, "CLEAR_FILTER")
    framework.expect_no_offer()
    applied(framework, "UNSUPPRESS")
    assert framework.offer(cpus=4)


def test_revive_still_does_both(framework):
    filtered_and_suppressed(framework)
    framework.send("REVIVE")
    assert framework.offer(cpus=4)


def test_clear_filter_can_name_one_agent(cluster, framework):
    second = cluster.start_agent()
    for agent in cluster.agents:
        framework.decline(framework.offer(agent=agent), refuse=FOREVER)
    applied(framework, "CLEAR_FILTER", agent_ids=[ident(second.id)])
    assert framework.offer(agent=second)
    framework.expect_no_offer(agent=cluster.agent)


def test_clear_filter_can_name_one_role(cluster):
    framework = cluster.start().framework(roles=["a", "b"])
    for _ in range(2):
        framework.decline(framework.offer(cpus=4), refuse=FOREVER)
    applied(framework, "CLEAR_FILTER", roles=["b"])
    framework.decline(framework.offer(role="b", cpus=4), refuse=FOREVER)
    framework.expect_no_offer()


@pytest.mark.parametrize(
    ("first", "second"), [("UNSUPPRESS", "CLEAR_FILTER"), ("CLEAR_FILTER", "UNSUPPRESS")]
)
def test_a_foreign_role_is_refused_and_changes_nothing(framework, first, second):
    filtered_and_suppressed(framework)
    applied(framework, first)
    response = framework.call(second, roles=["dev", "stranger"])
    assert response.status == 400
    assert b"stranger" in response.body
    framework.expect_no_offer()
