"""`runrig run`: submitting a job and following it. Start with `command.py`.

The rest loads only if an option needs it: `stdin.py` for --stdin, `terminal.py` for --tty, and
`throwaway.py` for --local, whose child process runs `servers.py`.
"""
