"""What `runrig exec` and an agent say to each other, over a duplex connection (`net/duplex/`).

The streams are the command's own descriptors, 0 to 2. The messages are JSON. The client sends a
`Start`, and then any number of `Control`; the agent sends one `End`, after all of the output.
`agent/api/exec_api.py` declares the three.
"""

import signal

PATH, PROTOCOL = "/exec", "runrig-exec"
STDIN, STDOUT, STDERR = STREAMS = (0, 1, 2)
# Those that a client may send. By name, since their numbers differ between kinds of machine.
SIGNALS = {
    name: signal.Signals[name].value
    for name in ("SIGHUP", "SIGINT", "SIGQUIT", "SIGKILL", "SIGTERM", "SIGUSR1", "SIGUSR2")
}
