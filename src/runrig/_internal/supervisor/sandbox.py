"""Reaching a container's sandbox as root."""

import os

_DIRECTORY = os.O_PATH | os.O_DIRECTORY


def open_sandbox(path: str, container_id: str) -> int:
    """A nested one is `containers/NAME` in its parent's, whose tasks could put a link there."""
    outermost, *names = path.rsplit("/", 2 * container_id.count("."))
    descriptor = os.open(outermost, _DIRECTORY)
    for name in names:
        outer = descriptor
        try:
            descriptor = os.open(name, _DIRECTORY | os.O_NOFOLLOW, dir_fd=outer)
        finally:
            os.close(outer)
    return descriptor
