"""The servers build large answers piecemeal, in two encodings, which must say the same."""

from runrig.wire import agent, codec, master
from tests.support.builders import quota, reserved, scalar, tagged, volume
from tests.support.transport import JSON, OPERATOR, PROTOBUF
from tests.support.waiting import settles
from tests.support.workloads import Executor

SHARED_READS = "HEALTH FLAGS VERSION LOGGING_LEVEL STATE FRAMEWORKS EXECUTORS TASKS OPERATIONS"
MASTER_READS = "AGENTS ROLES WEIGHTS MASTER QUOTA ACCOUNTS MAINTENANCE_SCHEDULE MAINTENANCE_STATUS"


def read(server, message, name, media_type):
    response = server.request("POST", OPERATOR, {"type": f"GET_{name}"}, {"Accept": media_type})
    assert response.status == 200, (name, response)
    return codec.decode(message, response.body, media_type)


def test_every_read_says_the_same_in_json_and_in_protobuf(cluster, framework):
    cluster.master.ok("UPDATE_QUOTA", quota_configs=[quota("dev", {"cpus": 1}, {"cpus": 8})])
    disk = reserved(scalar("disk", 10))
    operations = tagged("RESERVE", resources=[disk]), tagged("CREATE", volumes=[volume(disk)])
    framework.accept(framework.offer(disk=1024), *operations)
    framework.run("true")
    framework.start()
    Executor(framework).start()

    def differing(server, message, names):
        return [
            name
            for name in f"{SHARED_READS} {names}".split()
            if read(server, message, name, JSON) != read(server, message, name, PROTOBUF)
        ]

    # The last acknowledgements may still be on their way between two reads.
    settles(lambda: differing(cluster.master, master.Response, MASTER_READS), [])
    settles(lambda: differing(cluster.agent, agent.Response, "AGENT"), [])
