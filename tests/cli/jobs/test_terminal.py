"""`runrig run --tty`"""

import subprocess
import termios

from tests.cli.jobs.user import SHARED, Terminal, sh
from tests.support.proxy import Proxy
from tests.support.server import RUNRIG
from tests.support.waiting import DEADLINE, eventually

pytestmark = SHARED


def test_keys_size_and_ctrl_c_reach_the_task_and_the_terminal_is_restored(user):
    script = """
        trap 'stty size' WINCH; trap 'exit 6' INT
        stty size; read name; echo "hello, $name"; while :; do sleep 0.1; done
    """
    with Terminal("run", "--tty", *sh(script), size=(31, 97)) as terminal:
        terminal.shows("31 97")
        terminal.type("you\r")
        terminal.shows("hello, you")
        termios.tcsetwinsize(terminal.device, (40, 120))
        terminal.shows("40 120")
        terminal.type("\x03")
        assert terminal.exit_code() == 6
        assert termios.tcgetattr(terminal.device) == terminal.usual_mode


def test_a_session_outlasts_its_connection(user, shared_cluster):
    with (
        Proxy(shared_cluster.master.port) as proxy,
        Terminal("run", "--tty", f"--master={proxy.address}", *sh("echo once; read x")) as terminal,
    ):
        terminal.shows("once")
        eventually(lambda: b"CONTAINER_ID" in proxy.sent)
        proxy.cut()
        eventually(lambda: proxy.sent.count(b"CONTAINER_ID") == 2)
        terminal.type("\r")
        assert (terminal.exit_code(), terminal.text.count("once")) == (0, 1)


def test_stdin_may_be_a_pipe(user):
    command = [*RUNRIG, "run", "--tty", *sh("test -t 0 && tr a-z A-Z")]
    result = subprocess.run(command, input=b"quiet\n", capture_output=True, timeout=DEADLINE)
    assert (result.returncode, result.stdout.split()[-1]) == (0, b"QUIET")


def test_several_tasks_cannot_share_a_terminal(user):
    assert "one task" in user.fails("run", "--tty", "--array=1-2", "--", "sh", code=125)
