"""Flags as they were given, on the command line or in the environment, before any is parsed."""

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from runrig._internal.base.errors import StartupError
from runrig._internal.base.text_files import read_value
from runrig._internal.flags import libprocess

FILE_PREFIX = "file://"

_OLD_NAMES = {
    "authenticate": "authenticate_frameworks",
    "authenticate_http": "authenticate_http_readwrite",
    "user_sorter": "role_sorter",
    "allowed_capabilities": "effective_capabilities",
    "executor_secret_key": "jwt_secret_key",
}
_ADDRESS_VARIABLES = {
    f"LIBPROCESS_{name.upper()}": name for name in ("ip", "port", "advertise_ip", "advertise_port")
}


class GivenFlag(NamedTuple):
    """A flag's name and unparsed value, and where it was given."""

    name: str
    value: str | bool  # A bool comes from a bare `name` or `no-name`.
    origin: str = ""  # A variable or a file; empty for the command line.

    def __str__(self) -> str:
        return f"--{self.name} (from {self.origin})" if self.origin else f"--{self.name}"

    def text(self) -> str:
        """Return the value, or the content of the file that it names. Raises ValueError."""
        if isinstance(self.value, bool):
            return str(self.value).lower()
        if self.value.startswith(FILE_PREFIX):
            return read_value(Path(self.value.removeprefix(FILE_PREFIX)))
        return self.value


def canonical_name(name: str) -> str:
    """Return a flag's present name, for any spelling or older name that Mesos takes."""
    name = name.replace("-", "_").replace("slave", "agent")
    return _OLD_NAMES.get(name, name)


def switch(word: str, origin: str = "") -> GivenFlag:
    """Parse a bare `name` or `no-name`."""
    if word.startswith(("no-", "no_")):
        return GivenFlag(canonical_name(word[3:]), False, origin)
    return GivenFlag(canonical_name(word), True, origin)


def from_command_line(
    arguments: Sequence[str], takes_value: Callable[[str], bool]
) -> list[GivenFlag]:
    """Parse `--name=value`, `--name value`, `--name` and `--no-name`."""
    settings: list[GivenFlag] = []
    for word in arguments:
        if word.startswith("--"):
            if word != "--":
                settings.append(_from_word(word[2:]))
        elif settings and settings[-1].value is True and takes_value(settings[-1].name):
            settings[-1] = settings[-1]._replace(value=word)
        else:
            raise StartupError(f"{word!r} is not a flag; write --name=value, or see --help")
    return settings


def _from_word(word: str) -> GivenFlag:
    name, equals, value = word.partition("=")
    return GivenFlag(canonical_name(name), value) if equals else switch(name)


def from_environment(environment: Mapping[str, str]) -> Iterator[GivenFlag]:
    """Yield what LIBPROCESS_* and MESOS_* give. Later ones win, and many are not flags at all."""
    for variable, name in _ADDRESS_VARIABLES.items():
        if value := environment.get(variable):
            yield GivenFlag(name, value, variable)
    yield from itertools.starmap(GivenFlag, libprocess.tls_settings(environment))
    for variable, value in sorted(environment.items()):
        if variable.startswith("MESOS_"):
            yield GivenFlag(
                canonical_name(variable.removeprefix("MESOS_").lower()), value, variable
            )


def libprocess_warnings(environment: Mapping[str, str]) -> list[str]:
    """Return a warning for each LIBPROCESS_* variable that has no effect.

    Raises StartupError if TLS is asked for in a way that cannot be had.
    """
    return libprocess.tls_warnings(environment) + [
        f"{variable} has no effect"
        for variable in sorted(environment)
        if variable.startswith("LIBPROCESS_")
        and not variable.startswith("LIBPROCESS_SSL_")
        and variable not in _ADDRESS_VARIABLES
    ]
