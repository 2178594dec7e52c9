"""The files under /etc from which Mesos's Debian and RPM packages take a server's flags."""

import os
import shutil
import subprocess
from collections.abc import Iterator, Mapping
from pathlib import Path

from runrig._internal.base.errors import StartupError
from runrig._internal.base.text_files import read_value
from runrig._internal.flags.settings import GivenFlag, canonical_name, switch

_SUFFIXES = {"master": ("-master",), "agent": ("-slave", "-agent")}
_SHORT_VARIABLES = {
    "master": {"ZK": "zk", "IP": "ip", "PORT": "port", "CLUSTER": "cluster", "LOGS": "log_dir"},
    "agent": {"MASTER": "master", "IP": "ip", "LOGS": "log_dir", "ISOLATION": "isolation"},
}
_LEFT_BY_TOOLS = ("~", ".bak", ".dpkg-dist", ".dpkg-new", ".dpkg-old", ".rpmnew", ".rpmsave")
_SYSLOG_SWITCH = "?no-logger"  # Asks for the log on stderr, where it goes anyway.


class EtcFiles:
    """A server's files under /etc, and its `environment` once /etc/default/mesos* has run."""

    def __init__(self, server: str, inherited: Mapping[str, str]) -> None:
        self._server = server
        self._root = Path(inherited.get("RUNRIG_ETC_DIR") or "/etc")
        # Names such as PORT and IP mean other things unless the files set them.
        not_inherited = {*_SHORT_VARIABLES[server], "ULIMIT"}
        self.environment = {k: v for k, v in inherited.items() if k not in not_inherited}
        for suffix in ("", *_SUFFIXES[server]):
            if os.path.isfile(script := self._root / "default" / f"mesos{suffix}"):
                self.environment = _sourced(script, self.environment)

    def fallbacks(self) -> Iterator[GivenFlag]:
        """Yield the address in /etc/mesos/zk, which any other source overrides."""
        if os.path.isfile(path := self._root / "mesos" / "zk") and (url := _read(path)):
            yield GivenFlag("zk" if self._server == "master" else "master", url, str(path))

    def settings(self) -> Iterator[GivenFlag]:
        """Yield the flags that the short variables and the directories give. Later ones win."""
        for variable, name in _SHORT_VARIABLES[self._server].items():
            if value := self.environment.get(variable):
                yield GivenFlag(name, value, f"{variable} in {self._root}/default/mesos*")
        for suffix in _SUFFIXES[self._server]:
            for path in _entries(self._root / f"mesos{suffix}"):
                if setting := _setting(path):
                    yield setting


def _setting(path: Path) -> GivenFlag | None:
    if path.is_dir():
        if path.name not in ("attributes", "resources"):
            return None
        entries = [f"{entry.name}:{value}" for entry in _entries(path) if (value := _read(entry))]
        return GivenFlag(path.name, ";".join(entries), str(path)) if entries else None
    if path.name.startswith("?"):
        return None if path.name == _SYSLOG_SWITCH else switch(path.name[1:], str(path))
    return GivenFlag(canonical_name(path.name), _read(path), str(path))


def _entries(directory: Path) -> list[Path]:
    try:
        paths = sorted(directory.iterdir())
    except FileNotFoundError:
        return []
    except OSError as error:
        raise StartupError(f"cannot read {directory} ({error.strerror})") from None
    return [p for p in paths if not (p.name.startswith(".") or p.name.endswith(_LEFT_BY_TOOLS))]


def _read(path: Path) -> str:
    try:
        return read_value(path)
    except ValueError as error:
        raise StartupError(str(error)) from None


def _sourced(script: Path, environment: dict[str, str]) -> dict[str, str]:
    """Return the environment after a shell has sourced the script.

    It takes a real shell, since the packaged files hold such lines as ZK=`cat FILE`.
    """
    program = "exec 3>&1 >&2; set -ae; . /dev/stdin; exec /usr/bin/env -0 >&3"
    result = subprocess.run(
        [shutil.which("bash") or "/bin/sh", "-c", program],
        input=f"{_read(script)}\n:\n".encode(),
        env=environment,
        capture_output=True,
    )
    if result.returncode or not result.stdout:
        cause = result.stderr.decode(errors="replace").strip().partition("\n")[0]
        cause = cause.removeprefix("/dev/stdin: ") or f"it exits with {result.returncode}"
        raise StartupError(f"{script} failed as a shell script: {cause}")
    pairs = (os.fsdecode(entry).partition("=") for entry in result.stdout.split(b"\0") if entry)
    # A substituted file may have been saved with a byte-order mark or CRLF.
    return {name: value.strip("\ufeff\r\n") for name, _, value in pairs}
