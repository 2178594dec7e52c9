"""The subcommands. Each module has `main(arguments) -> int`, and is imported only when chosen."""


class Command:
    def __init__(self, module: str, summary: str, *, error_exit_code: int = 2) -> None:
        self.module = module
        self.summary = summary
        self.error_exit_code = error_exit_code


COMMANDS = {
    "run": Command("run", "Run a command on a throwaway cluster (--local)", error_exit_code=125),
    "local": Command("local", "Run a master and an agent on this machine"),
    "status": Command("status", "Show agents and frameworks"),
    "top": Command("top", "Watch what each role holds"),
    "role": Command("role", "List and set roles' weights, guarantees and limits"),
    "volume": Command("volume", "List, create, resize and destroy persistent volumes"),
    "drain": Command("drain", "Take agents out of service"),
    "undrain": Command("undrain", "Put agents back into service"),
    "master": Command("master", "Run a master"),
    "agent": Command("agent", "Run an agent"),
    "simulate": Command("simulate", "Try a policy on a trace of past jobs"),
    "emulate": Command("emulate", "Pose as many agents, to test a master"),
}

JOB_QUEUE_COMMANDS = ("submit", "why", "logs", "wait", "cancel", "retry", "get", "usage")
