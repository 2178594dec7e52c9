#!/usr/bin/env python3
"""Mail a job's notification to its owner.

    runrig master --notify_command='/etc/runrig/notify_mail.py --domain example.org' ...

It reads the event on stdin and needs only the standard library. A failure exits with a status other
than 0, so that the master tries again.
"""

import argparse
import json
import smtplib
import sys
from email.headerregistry import Address
from email.message import EmailMessage
from email.utils import formatdate
from typing import Any

VERBS = {"running": "has started", "cancelled": "was cancelled", "skipped": "was skipped"}


def one_line(text: object) -> str:
    """Return a user's text without the line breaks that would begin another header."""
    return "".join(each if each.isprintable() else " " for each in str(text))


def mail_of(event: dict[str, Any], sender: str, domain: str) -> EmailMessage:
    verb = VERBS.get(event["state"], event["state"])
    # The mail library would decode `=?utf-8?...?=`, in which a name can hide a line break.
    name = one_line(event["name"]).replace("=?", "= ?")
    counts = ", ".join(f"{count} {state}" for state, count in event["counts"].items() if count)
    lines = [f"Job {event['job']} ({event['name']}) {verb}.", f"Its tasks: {counts}."]
    if event["cause"]:
        lines.append(f"Cause: {event['cause']}")
    for task in event["failed_tasks"]:
        item = f" ({task['item']})" if task["item"] else ""
        lines.append(f"Task {task['index']}{item}: {task['cause']}")
    lines += ["", f"runrig status {event['job']}", f"runrig logs {event['job']}"]

    mail = EmailMessage()
    mail["From"] = sender
    mail["To"] = Address(username=event["user"], domain=domain)
    mail["Subject"] = f"Job {event['job']} ({name}) {verb}"
    mail["Date"] = formatdate(event["at"], localtime=True)
    mail["Message-ID"] = f"<{event['event_id']}@{domain}>"  # A repeat has the same one.
    mail["Auto-Submitted"] = "auto-generated"
    mail.set_content("\n".join(map(one_line, lines)), cte="quoted-printable")
    return mail


def main() -> None:
    parser = argparse.ArgumentParser(description="Mail a job's notification to its owner.")
    parser.add_argument("--domain", default="localhost", help="the mail goes to USER@DOMAIN")
    parser.add_argument("--sender", help="default: runrig@DOMAIN")
    parser.add_argument("--server", default="localhost:25", help="the SMTP server, as HOST:PORT")
    options = parser.parse_args()
    sender = options.sender or f"runrig@{options.domain}"
    mail = mail_of(json.load(sys.stdin.buffer), sender, options.domain)
    with smtplib.SMTP(options.server, local_hostname=options.domain, timeout=30) as server:
        server.send_message(mail)


if __name__ == "__main__":
    main()
