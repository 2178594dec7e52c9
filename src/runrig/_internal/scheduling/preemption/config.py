"""The flags of preemption, which the master and the simulator share."""

from dataclasses import dataclass

from runrig._internal.flags import flag
from runrig._internal.flags.parsers import BOOLEAN, DURATION, POSITIVE_DURATION, choice, number


@dataclass(frozen=True, kw_only=True)
class PreemptionConfig:
    preemption: str = flag(
        "aware",
        choice("aware", "on", "observe", "off"),
        "Lend idle guarantees to jobs and PREEMPTION_AWARE frameworks, and win them back (aware); "
        "to all frameworks (on); hold them idle, and report what `on` would ask for (observe); or "
        "hold them idle (off).",
    )
    preemption_interval: float = flag(1.0, POSITIVE_DURATION, "The time between rounds.")
    preemption_grace: float = flag(15.0, DURATION, "The time from the first ask to the kill.")
    preemption_max_kill_grace: float = flag(
        10.0, DURATION, "The most time that a victim's kill policy can add to that."
    )
    preemption_round_limit: float = flag(
        0.1, number(0, 1), "The share of the cluster that one round may newly ask for."
    )
    preemption_dead_zone: float = flag(
        0.1, number(0, 1000), "A role has a debt only when it is this fraction above its guarantee."
    )
    preemption_balance: bool = flag(
        False, BOOLEAN, "Also preempt toward weighted fair shares, beyond guarantees."
    )

    @property
    def lends(self) -> bool:
        return self.preemption in ("aware", "on")
