"""The `.proto` files that ship in the package."""

import subprocess
import sys

import pytest
from google.protobuf import descriptor_pb2, descriptor_pool, json_format, message_factory

from runrig.wire import _descriptors, codec, google
from tests.wire.examples import MESSAGES, MODULES, examples
from tools.render_proto import DESTINATION, render


@pytest.fixture(scope="module")
def compiled(tmp_path_factory):
    """Finds the class that protoc makes for a message, as a user's build would."""
    output = tmp_path_factory.mktemp("protoc") / "descriptors"
    options = ["-I.", "--include_imports", f"--descriptor_set_out={output}"]
    command = [sys.executable, "-m", "grpc_tools.protoc", *options, *render()]
    subprocess.run(command, cwd=DESTINATION, check=True)
    pool = descriptor_pool.DescriptorPool()
    for file in descriptor_pb2.FileDescriptorSet.FromString(output.read_bytes()).file:
        pool.Add(file)
    return lambda message: message_factory.GetMessageClass(
        pool.FindMessageTypeByName(_descriptors.full_name(message))
    )


def has_no_duration(message):
    """Google's Duration drops zeros and has a JSON form of its own, so it is tested apart."""
    return "Duration(" not in repr(message)


def test_the_files_are_current():
    paths = DESTINATION.rglob("*.proto")
    shipped = {str(path.relative_to(DESTINATION)): path.read_text() for path in paths}
    is_current = shipped == render()
    assert is_current, "run `make proto`"


def test_additions_are_marked_and_nothing_else_is():
    files = render()
    assert "UNSUPPRESS = 1000;  // Added by Runrig." in files["mesos/v1/scheduler/scheduler.proto"]
    assert "CHOWN = 1000;\n" in files["mesos/v1/mesos.proto"]
    assert "Added by" not in files["mesos/v1/executor/executor.proto"]


@pytest.mark.parametrize("module", MODULES, ids=lambda module: module.__name__)
def test_compiled_classes_and_our_codec_understand_each_other(compiled, module):
    for message in MESSAGES[module]:
        for example in filter(has_no_duration, examples(message, count=3)):
            theirs = compiled(message).FromString(codec.encode(example, codec.PROTOBUF))
            assert codec.decode(message, theirs.SerializeToString(), codec.PROTOBUF) == example

            # JSON names the fields, so this shows that each number was read as the right one.
            as_json = json_format.MessageToJson(theirs, preserving_proto_field_name=True)
            assert codec.decode(message, as_json.encode()) == example


def test_our_duration_is_googles(compiled):
    theirs = compiled(google.Duration)(seconds=3, nanos=5).SerializeToString()
    assert codec.decode(google.Duration, theirs, codec.PROTOBUF) == google.Duration(3, 5)
