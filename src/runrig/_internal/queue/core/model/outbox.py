"""The notifications that are stored and not yet delivered, and the order in which they are sent."""

from collections import Counter, OrderedDict, deque
from typing import Literal, NamedTuple

from msgspec import Struct

Receiver = Literal["command", "url"]  # The master's --notify_command, and its --notify_url.


class Notification(Struct):
    """The stored record of one message."""

    id: str
    job_id: int
    user: str
    at: float
    event: bytes  # JSON.
    settled: tuple[Receiver, ...] = ()  # Those that have taken it, or have been given up.


class Delivery(NamedTuple):
    """One try at giving a notification to a receiver."""

    receiver: Receiver
    id: str
    event: bytes
    failures: int = 0  # Of the earlier tries.


class Turns:
    """The deliveries that are ready for one receiver, and the count of those under way.

    Users take turns, and a user's repeats wait apart from their first tries. So neither a flood of
    jobs nor messages that always fail keep a new message waiting for long.
    """

    def __init__(self) -> None:
        self.under_way = 0
        self.lanes: OrderedDict[tuple[str, bool], deque[Delivery]] = OrderedDict()

    def add(self, user: str, delivery: Delivery) -> None:
        self.lanes.setdefault((user, delivery.failures > 0), deque()).append(delivery)

    def take(self) -> Delivery:
        key, lane = self.lanes.popitem(last=False)
        delivery = lane.popleft()
        if lane:
            self.lanes[key] = lane
        return delivery


class Outbox:
    """The state of `execution/notifications.py`."""

    def __init__(self, receivers: tuple[Receiver, ...]) -> None:
        self.notifications: dict[str, Notification] = {}  # By id.
        self.counts: Counter[str] = Counter()  # Of those, by user.
        self.turns = {receiver: Turns() for receiver in receivers}
