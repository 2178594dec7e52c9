"""Deliveries to a real command and a real URL, and the two example receivers."""

import asyncio
import contextlib
import email.policy
import json
import runpy
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import psutil
import pytest

from runrig._internal.base.errors import StartupError
from runrig._internal.flags.catalog import Catalog
from runrig._internal.flags.fields import flags_of
from runrig._internal.master.notification_flags import NotificationConfig
from runrig._internal.queue.channel import Notify
from runrig._internal.queue.core.model.outbox import Delivery
from runrig._internal.queue.receivers import Receivers
from tests.support.waiting import eventually

EXAMPLES = Path(__file__).parents[2] / "examples"
NAME = "x\r\nBcc: eve@example.org =?utf-8?q?=0D=0ABcc:_eve?= `<!channel>` @here"
EVENT = {
    "event_id": "7-1-1",
    "job": "7",
    "name": NAME,
    "user": "ann",
    "state": "failed",
    "at": 0,
    "tasks": 2,
    "counts": {"failed": 1, "succeeded": 1},
    "cause": "exit code 3",
    "failed_tasks": [{"index": 2, "item": "caf\xe9\n.\nQUIT", "cause": "exit code 3"}],
}


def failure_of(timeout=30.0, **flags):
    async def deliver():
        outcome = asyncio.get_running_loop().create_future()
        receivers = Receivers(Notify(timeout=timeout, **flags), outcome.set_result)
        with contextlib.closing(receivers):
            receivers.send(Delivery(*receivers.names, "id", b'{"job":"7"}\n'))
            return (await outcome).failure

    return asyncio.run(deliver())


@contextlib.contextmanager
def webhook(status):
    requests = []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            requests.append((self.path, self.headers["Authorization"], body))
            self.send_response(status)
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"127.0.0.1:{server.server_port}", requests
        finally:
            server.shutdown()


def test_a_command_reads_the_event_and_may_print_any_amount(tmp_path):
    assert failure_of(command=f"head -c 999999 /dev/zero >&2; tee {tmp_path}/event") is None
    assert (tmp_path / "event").read_text() == '{"job":"7"}\n'


def test_a_failed_command_is_reported_with_its_last_words():
    assert failure_of(command="echo no relay >&2; exit 75") == "it exited with 75: no relay"


def test_what_a_command_leaves_running_is_neither_awaited_nor_killed(tmp_path):
    go, sent = tmp_path / "go", tmp_path / "sent"
    wait = f"for n in $(seq 600); do [ -e {go} ] && break; sleep 0.1; done"
    assert failure_of(command=f"({wait}; touch {sent}) &") is None
    go.touch()
    eventually(sent.exists)


def test_a_hung_command_is_killed_with_its_children(tmp_path):
    def sleepers():
        lines = (each.info["cmdline"] or () for each in psutil.process_iter(["cmdline"]))
        return [line for line in lines if str(tmp_path) in line]

    command = f"sh -c 'sleep 60; :' {tmp_path} & wait"
    assert failure_of(0.2, command=command) == "it took over 0.2 seconds"
    eventually(lambda: not sleepers())


@pytest.mark.parametrize(("status", "failure"), [(204, None), (302, "it answered 302")])
def test_a_url_gets_a_post(status, failure):
    with webhook(status) as (address, requests):
        assert failure_of(url=f"http://a:b%40@{address}/hook?token=1") == failure
    assert requests == [("/hook?token=1", "Basic YTpiQA==", {"job": "7"})]


@pytest.mark.parametrize("url", ["x/hush", "ftp://x/hush", "http://x:y/hush", "http://x/ hush"])
def test_a_bad_url_is_refused_and_not_repeated(url):
    catalog = Catalog(flags_of(NotificationConfig), {})
    with pytest.raises(StartupError, match="invalid --notify_url: write an http") as caught:
        catalog.resolve(catalog.from_command_line([f"--notify_url={url}"]))
    assert "hush" not in str(caught.value)


def test_a_name_adds_no_header_to_the_examples_mail():
    made = runpy.run_path(EXAMPLES / "notify_mail.py")["mail_of"](EVENT, "rig@lab.test", "lab.test")
    mail = email.message_from_bytes(made.as_bytes(), policy=email.policy.default)
    assert (mail["To"], mail["Bcc"]) == ("ann@lab.test", None)
    assert mail["Subject"].isprintable() and mail["Subject"].endswith("@here) failed")
    assert "Task 2 (caf\xe9 . QUIT): exit code 3" in mail.get_content()


def test_a_name_mentions_nobody_in_the_examples_chat(tmp_path):
    with webhook(200) as (address, requests):
        (tmp_path / "url").write_text(f"http://{address}/hook\n")
        command = [sys.executable, EXAMPLES / "notify_chat.py", tmp_path / "url"]
        subprocess.run(command, input=json.dumps(EVENT), text=True, check=True)
    text = requests[0][2]["text"]
    assert not set(text) & set("<>@\n") and text.count("`") == 4
    assert text.endswith("of `ann` failed: 1 failed, 1 succeeded")
