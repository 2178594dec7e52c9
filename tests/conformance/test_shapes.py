"""Responses and events have the keys and JSON types of those that Mesos gave in samples/."""

import json
import re
from pathlib import Path

import pytest

from tests.conformance import scene

pytestmark = pytest.mark.xdist_group("shapes")  # so that the scene is played once

SAMPLES = sorted(Path(__file__).with_name("samples").glob("*.json"))

# Paths in the samples that belong to one build or implementation rather than to the API.
OPTIONAL = re.compile(
    r"""
    # the build, its flags and libprocess
      \.(build_\w+|git_sha|pid|url\.path)$ | \.flags\.
    | LIBPROCESS_ | MESOS_SLAVE_PID | MESOS_HTTP_COMMAND_EXECUTOR
    # the process that looks after a command task
    | \.executor_pid$ | executors\[\]\.labels
    | ^agent-v1.*executor_info\.(command|labels|name|source)
    | ^agent-v1.*completed_executors\[\]\.executor_info\.resources
    | ^environment-task.*(CHECKPOINT|RECOVERY|BACKOFF|GRACE)
    # fields filled in although nobody set them, and free text
    | \.command\.shell$ | framework_info\.failover_timeout$ | \.(re|un)registered_time
    | status(es\[\])?\.message$
    # metrics about internals
    | snapshot\.(?!master/|slave/)
    | snapshot.*(messages|valid_|event_queue|http_cache|revocable|preempted|recovery_|directory)
    | snapshot\.master/(frameworks/|operations/|slave_(shutdowns|unreachable|removals/))
    """,
    re.VERBOSE,
)


def shape(value, path=""):
    """Every (path, JSON type) in a document. All elements of an array share one path."""
    if isinstance(value, dict):
        children = [shape(child, f"{path}.{key}") for key, child in value.items()]
        return {(path, "object")}.union(*children)
    if isinstance(value, list):
        return {(path, "array")}.union(*(shape(child, f"{path}[]") for child in value))
    names = {bool: "boolean", int: "number", float: "number", str: "string"}
    return {(path, names.get(type(value), "null"))}


@pytest.fixture(scope="module")
def documents(request, new_cluster):
    with new_cluster() as cluster:
        request.node.cluster = cluster  # shows the logs should the scene fail
        collected = scene.collect(cluster)
    del request.node.cluster
    return collected


@pytest.mark.parametrize("sample", SAMPLES, ids=lambda path: path.stem)
def test_document_has_the_shape_of_its_sample(documents, sample):
    expected = shape(json.loads(sample.read_text()), sample.stem)
    required = {(path, kind) for path, kind in expected if not OPTIONAL.search(path)}
    if "-v1-" in sample.stem or "-event-" in sample.stem:
        # These are protobuf messages, in which an empty list is as good as none.
        required = {(path, kind) for path, kind in required if kind not in ("array", "object")}
    assert required
    assert sorted(required - shape(documents[sample.stem], sample.stem)) == []
