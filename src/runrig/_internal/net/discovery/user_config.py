"""The user's config.toml: their master, their credential for it, and default job options.

`runrig login` writes it. A client turns to it for whatever its flags and variables leave open.
Without the file that costs one failed system call, and no import.
"""

import os
from typing import Any, NamedTuple

from runrig._internal.auth import login
from runrig._internal.base.spelling import suggestion
from runrig._internal.base.text_files import read_user_text
from runrig._internal.net.address import parse_masters
from runrig._internal.net.errors import Refused

MAX_FILE_BYTES = 2**20
_KEYS: dict[str, tuple[tuple[type, ...], str]] = {
    "master": ((str,), 'write an address in quotes, such as "head:5050"'),
    "credential": ((str, dict), "write a file's path in quotes, or use `runrig login`"),
    "defaults": ((dict,), "write [defaults], and job options on the lines below it"),
}


class UserConfig(NamedTuple):
    """What the file says. Every mistake in it is raised as Refused."""

    path: str
    master: str | None = None
    credential: str | dict[str, Any] | None = None  # The path of its file, or its fields.
    defaults: dict[str, Any] | None = None

    def mistake(self, key: str, problem: object) -> Refused:
        return Refused(f"{self.path}: {key}: {problem}")

    def is_for(self, masters: str) -> bool:
        """Return whether these are the file's own masters, or some of them."""
        if self.master is None:
            return False
        given, own = parse_masters(masters), parse_masters(self.master)
        if type(given) is tuple and type(own) is tuple:
            return set(given) <= set(own)
        return given[:2] == own[:2]  # A ZooKeeper's servers and path.

    def read_credential(self) -> login.Credential | None:
        try:
            if isinstance(self.credential, str):
                named = os.path.expanduser(self.credential)
                return login.read_credential(
                    os.path.join(os.path.dirname(self.path), named), "this key"
                )
            return None if self.credential is None else login.credential_of(self.credential)
        except ValueError as error:
            raise self.mistake("credential", error) from None


def config_path() -> str:
    home = os.environ.get("XDG_CONFIG_HOME", "")
    if not os.path.isabs(home):
        home = os.path.expanduser("~/.config")
    return os.path.join(home, "runrig", "config.toml")


def read_text(path: str) -> str:
    """Return the file's text. It is empty if there is none, or if HOME is closed to this user."""
    if not os.path.exists(path):
        return ""
    try:
        text = read_user_text(path, MAX_FILE_BYTES + 1)
    except OSError as error:
        raise Refused(f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise Refused(f"{path} is not UTF-8 text; save it as UTF-8") from None
    if len(text) > MAX_FILE_BYTES:
        raise Refused(f"{path} is over the limit of {MAX_FILE_BYTES >> 20} MiB")
    return text


def load() -> UserConfig:
    path = config_path()
    return parse(path, read_text(path))


def parse(path: str, text: str) -> UserConfig:
    empty = UserConfig(path)
    if not text:
        return empty
    import tomllib

    try:
        document = tomllib.loads(text)
    except (ValueError, RecursionError) as error:
        raise Refused(f"{path} is not valid TOML: {error}") from None
    for key, value in document.items():
        if key not in _KEYS:
            otherwise = "there are master and credential, and job options go under [defaults]"
            raise empty.mistake(key[:100], f"unknown key; {suggestion(key, _KEYS, '', otherwise)}")
        types, advice = _KEYS[key]
        if not isinstance(value, types):
            raise empty.mistake(key, advice)
    config = UserConfig(path, **document)
    if config.master is not None:
        try:
            parse_masters(config.master)
        except ValueError as error:
            raise config.mistake("master", error) from None
    elif config.credential is not None:
        raise config.mistake("credential", "it is shown only to its own master; give master too")
    return config
