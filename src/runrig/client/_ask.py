"""The master's ask for tasks, as it ages."""

from typing import NamedTuple

from msgspec.structs import replace

from runrig.wire.scheduler import Event, Victim


class Ask(NamedTuple):
    event: Event.Preemption
    received_at: float

    def at(self, now: float) -> Event.Preemption | None:
        """None if it asks for nothing, or is void by now."""
        event, age = self.event, now - self.received_at
        valid_seconds = (event.valid_seconds or 0) - age
        if valid_seconds <= 0 or not (event.strict or event.negotiable):
            return None
        return replace(
            event,
            strict=_aged(event.strict, age),
            negotiable=_aged(event.negotiable, age),
            valid_seconds=valid_seconds,
        )


def _aged(victims: tuple[Victim, ...], age: float) -> tuple[Victim, ...]:
    return tuple(replace(v, seconds_left=max(0.0, (v.seconds_left or 0) - age)) for v in victims)
