"""Which cgroups the agent is in: the one reader of /proc/self/cgroup."""

from pathlib import Path, PurePosixPath

from runrig._internal.base.text_files import read_kernel_text

UNIFIED = ""  # Stands for v2 among the names of v1's controllers.

_OWN_FILE = Path("/proc/self/cgroup")


def memberships(file: Path | None = None) -> dict[str, PurePosixPath]:
    """Return this process's cgroups by controller, or those in another file of the same format.

    Each line is `NUMBER:CONTROLLER,...:PATH`. A kernel without cgroups has no such file.
    """
    try:
        lines = read_kernel_text(file or _OWN_FILE).splitlines()
    except FileNotFoundError:
        return {}
    rows = (line.split(":", 2) for line in lines)
    return {name: PurePosixPath(path) for _, names, path in rows for name in names.split(",")}
