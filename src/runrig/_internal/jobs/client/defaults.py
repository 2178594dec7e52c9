"""Default job options, from the table [defaults] of the user's config.toml."""

from runrig._internal.base.spelling import suggestion
from runrig._internal.jobs.client.specs import OptionError, Spec, spec_of
from runrig._internal.jobs.options.table import OPTIONS, options_of
from runrig._internal.net.discovery.user_config import UserConfig
from runrig._internal.net.errors import Refused

# `update` can change these, but they belong to one job.
_OF_ONE_JOB = ("name", "begin", "cwd", "send", "volume", "force")
# The defaults that a job with each of these options does not get, since they would not suit it.
_UNSUITED = {
    "service": ("time", "notice", "retries", "no_requeue"),
    "nodes": ("parallel",),
    "stdin": ("retries",),
    "tty": ("output", "error"),
}


class Defaults:
    """The options that a new job gets unless it gives them. Paths count from this directory."""

    def __init__(self, config: UserConfig) -> None:
        self._config = config
        given = config.defaults or {}
        allowed = [each.name for each in options_of("update") if each.name not in _OF_ONE_JOB]
        for key in given:
            if (name := key.replace("-", "_")) in allowed:
                continue
            if name in OPTIONS:
                raise self.mistake(key, "it belongs to one job, so it can have no default")
            hint = suggestion(name, allowed, "", "see `runrig submit --help`")
            raise self.mistake(key[:100], f"unknown option; {hint}")
        try:
            self._spec = spec_of(given)
        except OptionError as error:
            raise self.mistake(error.option, error.problem) from None

    def under(self, spec: Spec) -> Spec:
        """Return a job's options with the defaults. Tables, such as `env`, are joined by key."""
        if not self._spec:
            return spec
        unsuited = {name for kind, names in _UNSUITED.items() if spec.get(kind) for name in names}
        if (self._spec | spec).get("gpus", "0") == "0":
            unsuited.add("gpu_mem")
        if "check" not in spec:
            unsuited.add("check_grace")
        merged = {name: value for name, value in self._spec.items() if name not in unsuited}
        for name, value in spec.items():
            merged[name] = merged.get(name, {}) | value if isinstance(value, dict) else value
        return merged

    def __contains__(self, option: str) -> bool:
        return option in self._spec

    def mistake(self, option: str, problem: str) -> Refused:
        return self._config.mistake(f"defaults.{option}", problem)
