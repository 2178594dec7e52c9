"""The flags of preemption, which the master and the simulator share."""

from dataclasses import dataclass

from runrig._internal.flags import flag
from runrig._internal.flags.parsers import BOOLEAN, DURATION, POSITIVE_DURATION, choice, number
from runrig._internal.scheduling.settings import PreemptionSettings

_DEFAULTS = PreemptionSettings()


@dataclass(frozen=True, kw_only=True)
class PreemptionConfig:
    """The `--preemption` flags."""

    preemption: str = flag(
        _DEFAULTS.mode,
        choice("aware", "on", "observe", "off"),
        "Lend idle guarantees to jobs and PREEMPTION_AWARE frameworks, and win them back (aware); "
        "to all frameworks (on); hold them idle, and report what `on` would ask for (observe); or "
        "hold them idle (off).",
    )
    preemption_interval: float = flag(
        _DEFAULTS.interval, POSITIVE_DURATION, "The time between rounds."
    )
    preemption_grace: float = flag(
        _DEFAULTS.grace, DURATION, "The time from the first ask to the kill."
    )
    preemption_max_kill_grace: float = flag(
        _DEFAULTS.max_kill_grace,
        DURATION,
        "The most time that a victim's kill policy can add to that.",
    )
    preemption_round_limit: float = flag(
        _DEFAULTS.round_limit,
        number(0, 1),
        "The share of the cluster that one round may newly ask for.",
    )
    preemption_dead_zone: float = flag(
        _DEFAULTS.dead_zone,
        number(0, 1000),
        "A role has a debt only when it is this fraction above its guarantee.",
    )
    preemption_balance: bool = flag(
        _DEFAULTS.balance, BOOLEAN, "Also preempt toward weighted fair shares, beyond guarantees."
    )

    @property
    def preemption_settings(self) -> PreemptionSettings:
        return PreemptionSettings(
            mode=self.preemption,
            interval=self.preemption_interval,
            grace=self.preemption_grace,
            max_kill_grace=self.preemption_max_kill_grace,
            round_limit=self.preemption_round_limit,
            dead_zone=self.preemption_dead_zone,
            balance=self.preemption_balance,
        )
