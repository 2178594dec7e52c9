"""The `runrig` program.

Start with `commands`, which lists the subcommands, and `dispatch`, which runs one. `jobs` and `run`
have the users' commands, `cluster` the operators', `servers` those that start a server, and
`simulate` the simulators. `arguments`, `output`, `connection` and `amounts` are what they share.

Start-up time matters: a subcommand's imports wait until it is chosen, and this module imports
nothing until a Ctrl-C can be caught.
"""

INTERRUPTED = 130


def main() -> int:
    try:
        from runrig._internal.cli.dispatch import dispatch

        return dispatch()
    except KeyboardInterrupt:
        return INTERRUPTED
