"""Reading a client's events with a deadline."""

import contextlib
import getpass
import threading

from runrig.client import Scheduler, command_task, scalars
from runrig.wire import mesos
from tests.support.transport import HOST
from tests.support.waiting import DEADLINE, FOREVER


def address(server):
    return f"{HOST}:{server.port}"


def framework_info(*roles, **fields):
    capabilities = tuple(
        map(mesos.FrameworkInfo.Capability, ["MULTI_ROLE", "RESERVATION_REFINEMENT"])
    )
    fields = {"failover_timeout": FOREVER, "capabilities": capabilities} | fields
    return mesos.FrameworkInfo(getpass.getuser(), "library", roles=roles or ("dev",), **fields)


class Reader:
    """Advances `client.events()` only when asked, and closes a client that waits too long."""

    def __init__(self, client):
        self.client, self.seen, self.disconnections = client, [], []
        self._events = client.events(on_disconnect=self.disconnections.append)

    def wait(self, kind, where=lambda body: True):
        watchdog = threading.Timer(DEADLINE, self.client.close)
        watchdog.start()
        try:
            for event in self._events:
                self.seen.append(event)
                if event.type == kind and where(body := getattr(event, kind.lower(), None)):
                    return body
        finally:
            watchdog.cancel()
        raise AssertionError(f"no such {kind} event; latest events: {self.seen[-8:]}")

    def offer(self, where=lambda offer: True):
        """The next offer that passes `where`. Those before it are declined."""
        while True:
            offers = self.wait("OFFERS").offers
            chosen = next(filter(where, offers), None)
            if others := [offer for offer in offers if offer is not chosen]:
                self.client.decline(others, refuse_seconds=0)
            if chosen:
                return chosen

    def status(self, state):
        return self.wait("UPDATE", lambda update: update.status.state == state).status

    def launch(self, command, task_id="task"):
        offer = self.offer()
        task = command_task(offer, task_id, command, resources=scalars(cpus=0.5, mem=64))
        self.client.launch(offer, [task])
        return task


@contextlib.contextmanager
def subscribed(master, info=None, **options):
    """A Scheduler that has read SUBSCRIBED, and its Reader."""
    with Scheduler(info or framework_info(), master, **options) as scheduler:
        reader = Reader(scheduler)
        reader.wait("SUBSCRIBED")
        yield scheduler, reader
