"""The kinds of value that a flag can have."""

import ipaddress
import math
import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from runrig._internal.base import units as units
from runrig._internal.base.text_files import read_value

if TYPE_CHECKING:
    from runrig.wire._schema import WireMessage

T_co = TypeVar("T_co", covariant=True)
_Value = TypeVar("_Value")
_Message = TypeVar("_Message", bound="WireMessage")


@dataclass(frozen=True)
class Parser(Generic[T_co]):
    """A kind of value. `parse` raises ValueError, saying what to write; `show` is its inverse."""

    placeholder: str
    parse: Callable[[str], T_co]
    show: Callable[[Any], str] = str
    secret_file: bool = False  # `parse` gets the path, and no error repeats what was given.
    is_secret: bool = False  # The value itself may hold one, so no error repeats that either.


def _boolean(text: str) -> bool:
    if text not in ("true", "1", "false", "0"):
        raise ValueError("write true or false")
    return text in ("true", "1")


def _text(text: str) -> str:
    if not text.isprintable():
        raise ValueError("write one line of UTF-8 text")
    return text


def _path(text: str) -> Path:
    if not text or not text.isprintable():
        raise ValueError("write a path, in one line of UTF-8 text")
    return Path(os.path.expanduser(text)).absolute()  # Shells leave the ~ in --work_dir=~/x.


def _ip_address(text: str) -> str:
    try:
        return str(ipaddress.IPv4Address(text))
    except ValueError:
        raise ValueError("write an IPv4 address, such as 127.0.0.1") from None


def _duration_or_zero(text: str) -> float:
    return 0.0 if text == "0" else units.parse_duration(text)


def _positive_duration(text: str) -> float:
    if not (seconds := units.parse_duration(text)):
        raise ValueError("write a time above zero")
    return seconds


def integer(lowest: int = 0, highest: int = 2**63 - 1) -> Parser[int]:
    def parse(text: str) -> int:
        if not (text.isdecimal() and lowest <= int(text) <= highest):
            raise ValueError(f"write a whole number from {lowest} to {highest}")
        return int(text)

    return Parser("N", parse)


def number(lowest: float, highest: float) -> Parser[float]:
    def parse(text: str) -> float:
        try:
            value = float(text)
        except ValueError:
            value = math.nan
        if not lowest <= value <= highest:
            raise ValueError(f"write a number from {lowest:g} to {highest:g}")
        return value

    return Parser("X", parse, "{:.15g}".format)


def choice(*options: str) -> Parser[str]:
    def parse(text: str) -> str:
        if text not in options:
            raise ValueError(f"write {' or '.join(options)}")
        return text

    return Parser("|".join(options), parse)


def json_message(message: type[_Message]) -> Parser[_Message]:
    from runrig.wire import codec  # Slow to import, and commands that are not servers need none.

    def parse(text: str) -> _Message:
        return codec.decode(message, json_document(text).encode())

    return Parser("JSON", parse, lambda value: codec.encode(value).decode())


def secret_file(
    parse: Callable[[Path], _Value], show: Callable[[Any], str] = lambda _: "(hidden)"
) -> Parser[_Value]:
    """Return the parser of a flag that names a secret's file.

    A secret is never a flag's value, because every user can read a command line.
    """

    def parse_path(text: str) -> _Value:
        path = _path(text)
        if not (text.startswith(("/", "~", ".")) or os.path.exists(path)):
            raise ValueError("name the file that holds it, as in file:///etc/runrig/secret")
        return parse(path)

    return Parser("FILE", parse_path, show, secret_file=True)


def json_document(text: str) -> str:
    """Return the JSON that a value holds or names. As in Mesos, a path needs no file:// here."""
    is_path = text.startswith("/") or text.endswith(".json")
    return read_value(_path(text)) if is_path else text


def split_list(text: str, separator: str = ",") -> list[str]:
    """Return the items that are not blank. In a file, each may have a line of its own."""
    items = (item.strip() for item in text.replace("\n", separator).split(separator))
    return [item for item in items if item]


BOOLEAN = Parser("", _boolean, lambda value: str(value).lower())
TEXT = Parser("TEXT", _text)
PATH = Parser("PATH", _path)
IP_ADDRESS = Parser("IP", _ip_address)
PORT = integer(0, 65535)
DURATION = Parser("TIME", units.parse_duration, units.duration_text)
DURATION_OR_ZERO = Parser("TIME", _duration_or_zero, units.duration_text)  # 0 needs no unit.
POSITIVE_DURATION = Parser("TIME", _positive_duration, units.duration_text)
BYTES = Parser("SIZE", units.parse_size, units.size_text)
NAMES = Parser(
    "NAME,...",
    lambda text: frozenset(map(_text, split_list(text))),
    lambda names: ",".join(sorted(names)),
)
