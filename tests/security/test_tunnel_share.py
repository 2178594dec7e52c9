"""One user cannot take all of the master's ways to an agent."""

import base64
import contextlib
import http.client

from runrig._internal.master.core.agents.links import MAX_CHANNELS
from tests.support.secure import ALICE, BOB, start_secure_master
from tests.support.transport import HOST
from tests.support.waiting import DEADLINE


def test_idle_tunnels_of_one_user_leave_room_for_another(cluster):
    master = start_secure_master(cluster)
    cluster.start_agent()
    [agent] = master.get("/slaves")["slaves"]

    with contextlib.ExitStack() as opened:

        def upgrade(user):
            connection = http.client.HTTPConnection(HOST, master.port, timeout=DEADLINE)
            opened.callback(connection.close)
            token = base64.b64encode(":".join(user).encode()).decode()
            headers = {"Connection": "Upgrade", "Upgrade": "runrig-tunnel"}
            headers["Authorization"] = f"Basic {token}"
            connection.request("GET", f"/agents/{agent['id']}", headers=headers)
            return connection.getresponse().status

        assert [upgrade(ALICE) for _ in range(MAX_CHANNELS // 2 + 1)][-2:] == [101, 429]
        assert upgrade(BOB) == 101
