"""What a command, a secret and a check must be like.

Each function raises a `Refusal` that names the bad field, starting from the `field` it is given.
"""

from pathlib import PurePosixPath

from runrig._internal.base.errors import ErrorCode, Refusal
from runrig.wire import mesos

MAX_PORT = 65535


def check_command(command: mesos.CommandInfo, field: str, *, has_image: bool = False) -> None:
    """Check a CommandInfo. Only one that runs an image's entrypoint may have no `value`."""
    if command.value is None and not (has_image and command.shell is False):
        hint = "; to run the image's entrypoint, set shell to false" if has_image else ""
        raise Refusal(f"{field}.value is missing{hint}")
    if "\0" in "".join((command.value or "", command.working_directory or "", *command.arguments)):
        raise Refusal(f"{field} contains a NUL character")
    for uri in command.uris:
        _check_uri(uri, f"{field}.uris")
    for variable in command.environment.variables if command.environment else ():
        _check_variable(variable, f"{field}.environment: variable {variable.name!r}")


def _check_uri(uri: mesos.CommandInfo.URI, field: str) -> None:
    if not uri.value.strip() or "\0" in uri.value + (uri.output_file or ""):
        raise Refusal(f"{field} has an empty value, or a NUL character")
    if uri.output_file is not None:
        _check_inside_sandbox(uri.output_file, f"{field}: output_file")


def _check_inside_sandbox(name: str, field: str) -> None:
    path = PurePosixPath(name)
    if path.is_absolute() or ".." in path.parts or not path.name:
        raise Refusal(f"{field} {name!r} must be a relative path inside the sandbox")


def _check_variable(variable: mesos.Environment.Variable, where: str) -> None:
    if not variable.name or "=" in variable.name or "\0" in variable.name:
        raise Refusal(f"{where} needs a name without '=' or a NUL character")
    if variable.type == "SECRET":
        if variable.secret is None or variable.value is not None:
            raise Refusal(f"{where} is of the type SECRET, so it needs a secret and no value")
        has_nul = b"\0" in checked_secret(variable.secret, where)
    elif variable.value is None or variable.secret:
        raise Refusal(f"{where} needs a value, or the type SECRET and a secret")
    else:
        has_nul = "\0" in variable.value
    if has_nul:
        raise Refusal(f"{where} must have no NUL character")
    if variable.sandbox_directory:
        _check_inside_sandbox(variable.value or "", f"{where}: its value")


def checked_secret(secret: mesos.Secret, where: str) -> bytes:
    """Return the secret's bytes. Only a secret of the type VALUE is supported."""
    if secret.type == "REFERENCE" or secret.reference:
        raise Refusal(
            f"{where}: REFERENCE secrets are not supported; give a VALUE", ErrorCode.UNSUPPORTED
        )
    if secret.type != "VALUE" or secret.value is None:
        raise Refusal(f"{where}: a secret needs the type VALUE and a value")
    return secret.value.data


def check_probe(probe: mesos.HealthCheck | mesos.CheckInfo, field: str) -> None:
    """Check a task's health check, or its general check."""
    if probe.type not in ("COMMAND", "HTTP", "TCP"):
        raise Refusal(f"{field}.type must be COMMAND, HTTP or TCP")
    part = probe.type.lower()
    if getattr(probe, part) is None:
        raise Refusal(f"{field}.{part} is needed for the type {probe.type}")
    for name in ("delay_seconds", "interval_seconds", "timeout_seconds", "grace_period_seconds"):
        if not (getattr(probe, name, None) or 0) >= 0:
            raise Refusal(f"{field}.{name} must not be negative")
    if probe.type == "COMMAND" and (command := probe.command):
        inner = command if isinstance(command, mesos.CommandInfo) else command.command
        check_command(inner, f"{field}.command")
    elif not 0 < getattr(probe, part).port <= MAX_PORT:
        raise Refusal(f"{field}.{part}.port must be from 1 to {MAX_PORT}")
    if probe.type == "HTTP" and (http := probe.http):
        if http.path is not None and not (http.path.startswith("/") and http.path.isprintable()):
            raise Refusal(f"{field}.http.path must be one line that starts with '/'")
        if getattr(http, "scheme", None) not in (None, "http", "https"):
            raise Refusal(f"{field}.http.scheme must be http or https")
