"""`runrig local` serves its own user, and no other."""

import os
import urllib.parse

from runrig._internal.auth import login as login
from tests.cli.program import get, runrig, started
from tests.support.transport import OPERATOR, SCHEDULER, send


def status(port, path, headers=None):
    connection = send(port, "GET", path, None, headers)
    try:
        return connection.getresponse().status
    finally:
        connection.close()


def test_only_the_token_gets_in_and_clients_find_it(tmp_path):
    logs = tmp_path / "logs"
    with started("local", "--port=0", f"--work_dir={tmp_path}", f"--log_dir={logs}") as local:
        address = local.stdout.readline().strip()
        port, agent_port = int(address.split(":")[1]), get(address, "/slaves")["slaves"][0]["port"]
        for path in ("/state", OPERATOR, SCHEDULER, "/internal/agent", "/agents/x/state"):
            assert status(port, path) == 401
        assert [status(agent_port, path) for path in ("/state", OPERATOR)] == [401, 401]

        elsewhere = {"RUNRIG_CREDENTIAL": "/of/another/cluster", "HOME": str(tmp_path)}
        assert runrig("role", "list", f"--master={address}", env=elsewhere).returncode == 0

        link = next(line for line in local.stderr if "#token=" in line).split()[-1]
        token = urllib.parse.unquote(link.partition("#token=")[2])
        assert status(port, "/state", {"Authorization": f"Bearer {token}"}) == 200
        secret = login.local_token("127.0.0.1", port).secret
        shown = str(get(address, "/flags")) + (logs / "runrig-master.log").read_text()
        assert (secret in shown, token in shown) == (False, False)
    assert not os.path.exists(login.token_path("127.0.0.1", port))
