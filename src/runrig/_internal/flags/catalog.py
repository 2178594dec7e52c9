"""Every flag that a server knows: from what was given to values, and the text of `--help`."""

import textwrap
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from runrig._internal.base.errors import StartupError
from runrig._internal.base.spelling import suggestion
from runrig._internal.flags.fields import Flag
from runrig._internal.flags.mesos import FlagRule
from runrig._internal.flags.parsers import BOOLEAN, PATH
from runrig._internal.flags.settings import (
    FILE_PREFIX,
    GivenFlag,
    from_command_line,
    from_environment,
)

_LONGEST_ECHO = 60


@dataclass(frozen=True)
class Catalog:
    """A server's supported `flags`, and its `rules` for the rest of Mesos's."""

    flags: Mapping[str, Flag]
    rules: Mapping[str, FlagRule]

    def __contains__(self, name: str) -> bool:
        return name in self.flags or name in self.rules

    def from_command_line(self, arguments: Sequence[str]) -> list[GivenFlag]:
        return from_command_line(arguments, lambda name: not self._is_switch(name))

    def from_environment(self, environment: Mapping[str, str]) -> list[GivenFlag]:
        return [setting for setting in from_environment(environment) if setting.name in self]

    def resolve(self, settings: Iterable[GivenFlag]) -> tuple[dict[str, Any], list[str]]:
        """Return the values of the supported flags, and warnings. The last of a name wins."""
        chosen, warnings = self._last_of_each(settings)
        values = {}
        for name, setting in chosen.items():
            if name in self.flags:
                values[name] = _parsed(setting, self.flags[name])
            elif warning := _checked(setting, self.rules[name]):
                warnings.append(f"{setting} {warning}")
        for name, flag in self.flags.items():
            if flag.required and name not in values:
                raise StartupError(f"--{name}={flag.parser.placeholder} is required. {flag.help}")
        return values, warnings

    def _last_of_each(
        self, settings: Iterable[GivenFlag]
    ) -> tuple[dict[str, GivenFlag], list[str]]:
        chosen: dict[str, GivenFlag] = {}
        warnings = []
        for setting in settings:
            self._check_form(setting)
            earlier = chosen.get(setting.name, setting)
            if earlier.origin == setting.origin and earlier.value != setting.value:
                warnings.append(f"{setting} is given more than once; the last one counts")
            chosen[setting.name] = setting
        return chosen, warnings

    def _check_form(self, setting: GivenFlag) -> None:
        if setting.name not in self:
            hint = suggestion(setting.name, [*self.flags, *self.rules])
            raise StartupError(f"unknown flag {_one_line(str(setting))}; {hint}")
        if not isinstance(setting.value, str) and not self._is_switch(setting.name):
            raise StartupError(f"{setting} is not a switch; write --{setting.name}=VALUE")

    def _is_switch(self, name: str) -> bool:
        if name in self.flags:
            return self.flags[name].parser is BOOLEAN
        return name in self.rules and self.rules[name].is_switch


def _parsed(setting: GivenFlag, flag: Flag) -> Any:
    """Return a flag's value. The error repeats what was given only if it cannot be a secret."""
    given = str(setting.value)
    try:
        is_path = flag.parser is PATH or flag.parser.secret_file
        return flag.parser.parse(given.removeprefix(FILE_PREFIX) if is_path else setting.text())
    except ValueError as error:
        may_hold_password = "@" in given or flag.parser.secret_file or flag.parser.is_secret
        echo = "" if may_hold_password or len(given) > _LONGEST_ECHO else f" {given!r}"
        raise StartupError(_one_line(f"invalid {setting}{echo}: {error}")) from None


def _checked(setting: GivenFlag, rule: FlagRule) -> str | None:
    try:
        return rule.check(setting)
    except ValueError as error:
        raise StartupError(_one_line(f"{setting}: {error}")) from None


def _one_line(text: str) -> str:
    return " ".join(text.splitlines())


_WIDTH = 80
_INDENT = " " * 6


def usage(program: str, description: str, flags: Mapping[str, Flag]) -> str:
    """Return the text of a server's `--help`."""
    entries = [_entry(name, flag) for name, flag in flags.items()]
    heading = f"usage: {program} [--FLAG=VALUE]..."
    return "\n".join([heading, "", textwrap.fill(description, _WIDTH), "", *entries])


def _entry(name: str, flag: Flag) -> str:
    form = f"--[no-]{name}" if flag.parser is BOOLEAN else f"--{name}={flag.parser.placeholder}"
    text = flag.help
    if flag.required:
        text += " Required."
    elif flag.default is not None and (default := flag.parser.show(flag.default)):
        text += f" Default: {default}"
    body = textwrap.fill(text, _WIDTH, initial_indent=_INDENT, subsequent_indent=_INDENT)
    return f"  {form}\n{body}"
