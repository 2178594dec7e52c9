"""The `runrig` program. Nothing is imported until a Ctrl-C can be caught."""

INTERRUPTED = 130


def main() -> int:
    try:
        from runrig._internal.cli.dispatch import dispatch

        return dispatch()
    except KeyboardInterrupt:
        return INTERRUPTED
