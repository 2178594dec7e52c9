"""The files that hold a server's secrets."""

import contextlib
import fcntl
import os
import secrets
import stat
import tempfile
from collections.abc import Iterator
from pathlib import Path

from runrig._internal.auth import login as login
from runrig._internal.auth.acls import QUEUE_PRINCIPAL
from runrig._internal.auth.login import Credential
from runrig._internal.base.errors import StartupError
from runrig._internal.base.logs import Logger
from runrig._internal.base.text_files import read_value
from runrig._internal.base.users import user_name

METRICS_PRINCIPAL = "runrig-metrics"  # It may read metrics and nothing else, whatever the ACLs say.

_log = Logger(__name__)


class CredentialsFile:
    """A file of credentials, which is read again when it changes.

    Raises ValueError if it is wrong at first. A later mistake leaves the last good list.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self._version = self._current_version()
        self.credentials = self._read()

    @property
    def is_open_to_others(self) -> bool:
        return bool(self._version and self.path.stat().st_mode & stat.S_IROTH)

    def refresh(self) -> bool:
        """Read the file again if it has changed, and return whether `credentials` is new."""
        if (version := self._current_version()) == self._version:
            return False
        self._version = version
        try:
            self.credentials = self._read()
        except ValueError as error:
            _log.error("Keeping the credentials that were read before: {}", error)
            return False
        _log.info("Read {} credentials from {}", len(self.credentials), self.path)
        return True

    def _current_version(self) -> tuple[int, ...]:
        try:
            status = self.path.stat()
        except OSError:
            return ()
        # A pipe, as from `<(...)`, can be read only once.
        regular = stat.S_ISREG(status.st_mode)
        return (status.st_ino, status.st_size, status.st_ctime_ns) if regular else ()

    def _read(self) -> list[Credential]:
        text = read_value(self.path)
        try:
            credentials = login.parse_credentials(text)
        except ValueError as error:
            raise ValueError(f"in {self.path}, {error}") from None
        if not credentials:
            raise ValueError(f"{self.path} has no credential")
        if any(credential.principal == QUEUE_PRINCIPAL for credential in credentials):
            raise ValueError(f"in {self.path}, the principal {QUEUE_PRINCIPAL} is the job queue's")
        return credentials


def new_secret() -> str:
    return secrets.token_hex(24)


def write_privately(path: Path, text: str) -> None:
    """Replace a file atomically. It is private, unless the old one was shared."""
    with tempfile.NamedTemporaryFile("w", encoding="utf-8", dir=path.parent, delete=False) as file:
        try:
            file.write(text)
            file.flush()
            os.fsync(file.fileno())
            # Its server must still be able to read it.
            with contextlib.suppress(FileNotFoundError):
                old = path.stat()
                os.fchown(file.fileno(), old.st_uid, old.st_gid)
                os.fchmod(file.fileno(), stat.S_IMODE(old.st_mode))
            os.replace(file.name, path)
        except OSError:
            os.unlink(file.name)
            raise


def new_local_token() -> Credential:
    """Return a new credential for this process's user, for a server that only they may call."""
    return Credential(user_name(os.geteuid()), new_secret())


@contextlib.contextmanager
def published(token: Credential, ip: str, port: int) -> Iterator[None]:
    """Leave the token where this user's clients find it for that address, while this lasts."""
    if login.local_token(ip, port):
        raise StartupError(f"cannot listen on {ip}:{port} (address already in use); change --port")
    path = Path(login.token_path(ip, port))
    try:
        _make_private_directory(path.parent)
        descriptor, draft = tempfile.mkstemp(dir=path.parent)
        os.write(descriptor, token.as_json().encode())
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        os.replace(draft, path)
    except OSError as error:
        raise StartupError(
            f"cannot keep this cluster's token in {path}: {error.strerror}"
        ) from None
    try:
        yield
    finally:
        path.unlink(missing_ok=True)
        os.close(descriptor)


def _make_private_directory(directory: Path) -> None:
    directory.mkdir(0o700, exist_ok=True)
    status = directory.lstat()
    if not stat.S_ISDIR(status.st_mode) or status.st_uid != os.geteuid() or status.st_mode & 0o077:
        raise StartupError(
            f"{directory} is to hold this cluster's token, but is open to other users; remove it"
        )
