"""The master's flags that say where jobs' notifications go."""

import re
import urllib.parse
from dataclasses import dataclass

from runrig._internal.flags import flag
from runrig._internal.flags.parsers import POSITIVE_DURATION, Parser


def _command(text: str) -> str:
    if not text.strip() or "\0" in text or text.encode(errors="replace").decode() != text:
        raise ValueError("write a command for sh, in UTF-8 text")
    return text


def _url(text: str) -> str:
    try:
        url = urllib.parse.urlsplit(text)
        host = (url.hostname or "").encode("idna")
        if url.scheme in ("http", "https") and host and url.port != 0 and _is_plain(text):
            return text
    except ValueError:
        pass
    raise ValueError("write an http:// or https:// URL, in ASCII and without spaces")


def _is_plain(text: str) -> bool:
    return bool(re.fullmatch("[!-~]+", text))


@dataclass(frozen=True, kw_only=True)
class NotificationConfig:
    """The receivers of `runrig submit --notify`. Either may hold a token, so neither is shown."""

    notify_command: str | None = flag(
        None,
        Parser("COMMAND", _command, lambda _: "(hidden)", is_secret=True),
        "Have sh run this for each notification of a job, with the event as JSON on stdin.",
    )
    notify_url: str | None = flag(
        None,
        Parser("URL", _url, lambda _: "(hidden)", is_secret=True),
        "POST each notification of a job there, as JSON. file://PATH names a file that holds it.",
    )
    notify_timeout: float = flag(
        60.0, POSITIVE_DURATION, "How long a receiver has, before a notification is sent again."
    )
