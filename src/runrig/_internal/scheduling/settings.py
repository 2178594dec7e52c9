"""The operator's settings for scheduling, as plain records. The master's flags fill them."""

from dataclasses import dataclass

from runrig._internal.resources import Quantities
from runrig._internal.scheduling.usage.meter import DEFAULT_HALF_LIFE


@dataclass(frozen=True)
class AllocatorSettings:
    """How offers are made, which docs/allocation.md explains. Times are in seconds."""

    interval: float = 1.0  # The shortest filter, and the time between offers to idle frameworks.
    offer_hold: float = 30.0  # After this, an offer is rescinded if another framework can use it.
    offer_timeout: float | None = None  # After this, it is rescinded in any case.
    minimum: tuple[Quantities, ...] = ()  # An offer must have one of these, if there are any.
    keep_gpu_agents_for_gpu_frameworks: bool = True
    excluded_from_shares: frozenset[str] = frozenset()  # Names that dominant shares ignore.
    region: str | None = None  # The master's own.
    usage_half_life: float = DEFAULT_HALF_LIFE  # Zero ignores the past.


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
