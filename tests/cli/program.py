"""The `runrig` program, run as a user runs it."""

import contextlib
import json
import os
import re
import subprocess
import urllib.request

from runrig._internal.auth import login as login
from tests.support.server import RUNRIG
from tests.support.waiting import DEADLINE


def _environment(changes):
    return os.environ | (changes or {})


def runrig(*arguments, env=None, text=True, **options):
    """Run it to its end."""
    return subprocess.run(
        [*RUNRIG, *arguments],
        env=_environment(env),
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=text,
        timeout=DEADLINE,
        **options,
    )


def refusal(*arguments, exit_code=2, **options):
    """The one line with which it refuses."""
    result = runrig(*arguments, **options)
    assert (result.returncode, result.stdout) == (exit_code, ""), result.stderr
    assert re.fullmatch(r"runrig[ a-z]*: .+\n", result.stderr), result.stderr
    return result.stderr


@contextlib.contextmanager
def started(*arguments, env=None, **options):
    """Keep it running. Its stdout and stderr are pipes."""
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True} | options
    with subprocess.Popen(
        [*RUNRIG, *arguments], env=_environment(env), stdin=subprocess.DEVNULL, **options
    ) as process:
        try:
            yield process
        finally:
            process.terminate()
            try:
                process.wait(DEADLINE)
            finally:
                process.kill()


def get(address, path):
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    host, port = address.split(":")
    token = login.find(host, int(port)).headers
    request = urllib.request.Request(f"http://{address}{path}", headers=token)
    with direct.open(request, timeout=DEADLINE) as response:
        return json.load(response)


def get_once_listening(process, address, path):
    """The first answer that `process` gives, or None if it does not listen yet."""
    assert process.poll() is None, process.stderr.read()
    try:
        return get(address, path)
    except urllib.error.HTTPError as error:
        assert error.code == 503 or (error.code == 401 and "local" in process.args)  # Too early.
    except urllib.error.URLError:
        pass
    return None
