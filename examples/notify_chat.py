#!/usr/bin/env python3
"""Post a job's notification to an incoming webhook of Slack or Mattermost.

    runrig master --notify_command='/etc/runrig/notify_chat.py /etc/runrig/webhook' ...

The file holds the webhook's URL, which is a secret. Since a channel has many readers, the message
has only what users can see of one another's jobs. It needs only the standard library.
"""

import http.client
import json
import sys
import urllib.request
from pathlib import Path
from typing import Any

VERBS = {"running": "has started", "cancelled": "was cancelled", "skipped": "was skipped"}
# Slack's three control characters, the end of a code span, and the start of a mention.
ESCAPES = str.maketrans(
    {"&": "&amp;", "<": "&lt;", ">": "&gt;", "`": "'", "@": "\N{FULLWIDTH COMMERCIAL AT}"}
)


def literal(text: str) -> str:
    """Return a user's text as code, in which it can neither link, format nor mention anyone."""
    one_line = "".join(each if each.isprintable() else " " for each in text)
    return f"`{one_line.translate(ESCAPES)}`"


def text_of(event: dict[str, Any]) -> str:
    verb = VERBS.get(event["state"], event["state"])
    text = f"Job {event['job']} {literal(event['name'])} of {literal(event['user'])} {verb}"
    counts = ", ".join(f"{count} {state}" for state, count in event["counts"].items() if count)
    return f"{text}: {counts}" if event["tasks"] > 1 else text


def main() -> None:
    if len(sys.argv) != 2:
        sys.exit("usage: notify_chat.py FILE_WITH_THE_URL < EVENT")
    url = Path(sys.argv[1]).read_text(encoding="utf-8-sig").strip()
    body = json.dumps({"text": text_of(json.load(sys.stdin.buffer))}).encode()
    try:
        request = urllib.request.Request(url, body, {"Content-Type": "application/json"})
        urllib.request.urlopen(request, timeout=30).close()
    except OSError as error:
        sys.exit(f"the webhook did not take it: {error}")
    except (ValueError, http.client.InvalidURL):  # Their text has the URL, and would be logged.
        sys.exit(f"{sys.argv[1]} does not hold a URL")


if __name__ == "__main__":
    main()
