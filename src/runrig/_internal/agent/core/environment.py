"""The variables that a container's first process is given."""

from runrig._internal.agent.core.context import AgentSettings
from runrig._internal.base.units import duration_text
from runrig.wire import mesos

DEFAULT_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
LONGEST_BACKOFF_SECONDS = 2.0  # Between an executor's tries to subscribe again.


def agent_variables(settings: AgentSettings) -> dict[str, str]:
    return {"PATH": DEFAULT_PATH, "LIBPROCESS_IP": settings.ip, **settings.environment}


def command_variables(command: mesos.CommandInfo | None, sandbox: str) -> dict[str, str]:
    given = command.environment.variables if command and command.environment else ()
    own = {variable.name: _value_of(variable, sandbox) for variable in given}
    return own | {"MESOS_DIRECTORY": sandbox, "MESOS_SANDBOX": sandbox}


def recovery_variables(settings: AgentSettings) -> dict[str, str]:
    return {
        "MESOS_RECOVERY_TIMEOUT": duration_text(settings.recovery_timeout),
        "MESOS_SUBSCRIPTION_BACKOFF_MAX": duration_text(LONGEST_BACKOFF_SECONDS),
    }


def _value_of(variable: mesos.Environment.Variable, sandbox: str) -> str:
    if variable.secret and variable.secret.value:
        return variable.secret.value.data.decode(errors="surrogateescape")
    if variable.sandbox_directory:
        return f"{sandbox}/{variable.value}"
    return variable.value or ""
