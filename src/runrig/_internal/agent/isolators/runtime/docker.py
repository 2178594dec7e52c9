"""The parameters of a DOCKER container, which are options of `docker run`."""

import ipaddress
import os
import re
from collections.abc import Callable

from runrig._internal.agent.isolators.devices import EVERY_DEVICE, rule_for
from runrig._internal.agent.isolators.interface import Isolator, Launch, LaunchError
from runrig._internal.agent.isolators.runtime import capabilities
from runrig._internal.agent.isolators.runtime.privileges import UNLIMITED
from runrig._internal.supervisor.linux.kernel import RLIMIT_NUMBERS
from runrig._internal.supervisor.messages import Bind

_ALIASES = {
    "e": "env",
    "w": "workdir",
    "u": "user",
    "h": "hostname",
    "v": "volume",
    "l": "label",
    "dns-opt": "dns-option",
}
_READ_ELSEWHERE = ("entrypoint", "user", "volume")
_IGNORED = ("label", "rm")
_FOR_ROOT_ONLY = ("cap-add", "device", "group-add", "sysctl")
_DEFAULT_SHM_BYTES = 64 * 2**20
_WORD = re.compile(r"[\w.:-]+", re.ASCII)


def parameters(launch: Launch) -> list[tuple[str, str]]:
    """Return a DOCKER container's parameters, under their long names."""
    given = launch.docker.parameters if launch.docker else ()
    pairs = ((entry.key.strip().lstrip("-"), entry.value) for entry in given)
    return [(_ALIASES.get(key, key), value) for key, value in pairs]


def parameter(launch: Launch, name: str) -> str | None:
    """Return the last value of a parameter, if it has one."""
    return dict(parameters(launch)).get(name)


def check_parameters(launch: Launch) -> None:
    """Refuse parameters that are not supported, or are only for root."""
    for key, _ in parameters(launch):
        if key not in (*_SETTERS, *_READ_ELSEWHERE, *_IGNORED):
            raise LaunchError(f"The Docker parameter {key[:100]!r} is not supported; remove it")
        if key in _FOR_ROOT_ONLY and not _is_root(launch):
            raise LaunchError(f"The Docker parameter {key!r} is only for tasks that run as root")
    if launch.docker and launch.docker.privileged and not _is_root(launch):
        raise LaunchError("A privileged container is only for tasks that run as root")


class DockerParameterIsolator(Isolator):
    """Gives a DOCKER container Docker's defaults, and applies each parameter by `_SETTERS`."""

    def prepare(self, launch: Launch) -> None:
        if not launch.docker:
            return
        runc = launch.require_runc()
        runc.namespaces |= {"pid": None, "ipc": None, "uts": None}
        runc.shm_bytes = _DEFAULT_SHM_BYTES
        launch.environment["MESOS_CONTAINER_NAME"] = f"mesos-{launch.id}"
        if launch.docker.privileged:
            runc.privileged = runc.unconfined = True
            runc.bounding_capabilities = capabilities.held()
            launch.devices += (EVERY_DEVICE,)
        # As in Docker, what is added outranks what is dropped.
        for key, value in sorted(parameters(launch), key=lambda pair: pair[0] == "cap-add"):
            try:
                if setter := _SETTERS.get(key):
                    setter(launch, value)
            except (ValueError, OSError) as error:
                cause = error.strerror if isinstance(error, OSError) else error
                raise LaunchError(f"Cannot honour the Docker parameter {key!r}: {cause}") from None


def _is_root(launch: Launch) -> bool:
    return launch.account is None and os.geteuid() == 0


def _boolean(text: str) -> bool:
    if text.lower() not in ("", "true", "1", "false", "0"):
        raise ValueError("write true or false")
    return text.lower() not in ("false", "0")


def _size(text: str) -> int:
    if not (match := re.fullmatch(r"(\d{1,15}(?:\.\d+)?) ?(?:([kmgt])i?)?b?", text.lower())):
        raise ValueError("write a size, such as 256m")
    return int(float(match[1]) * 1024 ** " kmgt".index(match[2] or " "))


def _integer(text: str) -> int:
    if not re.fullmatch(r"-1|\d{1,18}", text):
        raise ValueError(f"{text[:40]!r} is not a whole number")
    return int(text)


def _word(text: str) -> str:
    if not _WORD.fullmatch(text):
        raise ValueError(f"{text[:100]!r} may have only letters, digits and any of . : - _")
    return text


def _absolute(path: str) -> str:
    if not path.startswith("/"):
        raise ValueError("write an absolute path")
    return os.path.normpath(path)


def _env(launch: Launch, text: str) -> None:
    name, equals, value = text.partition("=")
    if not (name and equals):
        raise ValueError("write NAME=VALUE")
    launch.environment[name] = value


def _capability(launch: Launch, text: str, add: bool) -> None:
    runc, name = launch.require_runc(), text.upper().removeprefix("CAP_")
    if name != "ALL" and name not in capabilities.NAMES:
        raise ValueError(f"{text[:100]!r} is not a capability")
    named = capabilities.held() if name == "ALL" else {name}
    before = runc.bounding_capabilities
    before = capabilities.usual_in_images() if before is None else before
    runc.bounding_capabilities = before | named if add else before - named


def _ulimit(launch: Launch, text: str) -> None:
    name, _, values = text.partition("=")
    if (kind := f"RLIMIT_{name.upper()}") not in RLIMIT_NUMBERS:
        raise ValueError("write NAME=SOFT[:HARD], such as nofile=1024:4096")
    soft, _, hard = values.replace("unlimited", str(UNLIMITED)).partition(":")
    launch.setup.rlimits += ((kind, _integer(soft), _integer(hard or soft)),)


def _tmpfs(launch: Launch, text: str) -> None:
    path, _, given = text.partition(":")
    options = [option for option in given.split(",") if option]
    sized = [option for option in options if re.fullmatch(r"(size|mode|uid|gid)=\w+%?", option)]
    if unknown := {*options} - {*sized, "rw", "ro", "exec", "nosuid", "nodev", "noexec"}:
        raise ValueError(f"its option {min(unknown)[:40]!r} is not supported")
    bind = Bind(None, _absolute(path), "ro" in options, options=",".join(sized))
    launch.require_runc().binds.append(bind.replace(no_exec="exec" not in options))


def _add_host(launch: Launch, text: str) -> None:
    name, _, address = text.partition("=" if "=" in text else ":")
    launch.require_runc().extra_hosts.append((_address(address.strip("[]")), _word(name)))


def _address(text: str) -> str:
    return _word(str(ipaddress.ip_address(text)))


def _resolver(keyword: str, check: Callable[[str], str]) -> Callable[[Launch, str], None]:
    return lambda launch, text: (
        launch.require_runc().dns.setdefault(keyword, []).append(check(text))
    )


def _namespace(kind: str) -> Callable[[Launch, str], None]:
    def share(launch: Launch, text: str) -> None:
        if text not in ("host", "private"):
            raise ValueError("only host and private are supported")
        if text == "host":
            launch.require_runc().namespaces.pop(kind, None)

    return share


def _security_option(launch: Launch, text: str) -> None:
    name, _, value = text.replace(":", "=").partition("=")
    if name == "no-new-privileges":
        launch.setup.no_new_privileges = _boolean(value)
    elif (name, value) == ("seccomp", "unconfined"):
        launch.require_runc().unconfined = True
    elif (name, value) not in (("apparmor", "unconfined"), ("label", "disable")):
        raise ValueError("only no-new-privileges and seccomp=unconfined are supported")


def _device(launch: Launch, text: str) -> None:
    source, *rest = text.split(":")
    access = rest.pop() if rest and re.fullmatch("[rwm]+", rest[-1]) else "rwm"
    launch.devices += (rule_for(_absolute(source), access),)
    launch.require_runc().device_nodes[_absolute(rest[0] if rest else source)] = source


def _sysctl(launch: Launch, text: str) -> None:
    name, _, value = text.partition("=")
    launch.require_runc().sysctls[_word(name)] = (
        value  # runc refuses any that would reach the host.
    )


def _attribute(name: str, parse: Callable[[str], object]) -> Callable[[Launch, str], None]:
    return lambda launch, text: setattr(launch.require_runc(), name, parse(text))


_SETTERS: dict[str, Callable[[Launch, str], None]] = {
    "add-host": _add_host,
    "cap-add": lambda launch, text: _capability(launch, text, add=True),
    "cap-drop": lambda launch, text: _capability(launch, text, add=False),
    "device": _device,
    "dns": _resolver("nameserver", _address),
    "dns-option": _resolver("options", _word),
    "dns-search": _resolver("search", _word),
    "env": _env,
    "group-add": lambda launch, text: launch.require_runc().extra_groups.append(_integer(text)),
    "hostname": _attribute("hostname", _word),
    "init": _attribute("needs_init", _boolean),
    "ipc": _namespace("ipc"),
    "pid": _namespace("pid"),
    "pids-limit": _attribute("max_processes", _integer),
    "read-only": _attribute("read_only_root", _boolean),
    "security-opt": _security_option,
    "shm-size": _attribute("shm_bytes", _size),
    "sysctl": _sysctl,
    "tmpfs": _tmpfs,
    "ulimit": _ulimit,
    "workdir": _attribute("working_directory", _absolute),
}
