"""The operator's settings for scheduling, as plain records. The master's flags fill them."""

from dataclasses import dataclass

from runrig._internal.resources import Quantities


@dataclass(frozen=True, kw_only=True)
class PreemptionSettings:
    """The `--preemption` flags, which docs/preemption.md explains. Times are in seconds."""

    mode: str = "aware"  # Or "on", "observe" or "off".
    interval: float = 1.0
    grace: float = 15.0
    max_kill_grace: float = 10.0
    round_limit: float = 0.1
    dead_zone: float = 0.1
    balance: bool = False

    @property
    def lends(self) -> bool:
        """Whether idle guarantees are lent, and won back by preemption."""
        return self.mode in ("aware", "on")


@dataclass(frozen=True)
class AllocatorSettings:
    """The master's settings for allocation. Times are in seconds."""

    interval: float = 1.0
    offer_hold: float = 30.0
    offer_timeout: float | None = None
    minimum: tuple[Quantities, ...] = ()  # An offer must have one of these, if there are any.
    keep_gpu_agents_for_gpu_frameworks: bool = True
    excluded_from_shares: frozenset[str] = frozenset()  # Resources that do not count toward shares.
    region: str | None = None
