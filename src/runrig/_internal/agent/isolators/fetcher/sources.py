"""Getting the file that a URI names into the current directory."""

import contextlib
import os
import select
import ssl
import stat
import subprocess
from collections.abc import Generator, Iterable, Iterator
from typing import BinaryIO

from runrig._internal.agent.isolators.fetcher.messages import FetchError, FetchRequest
from runrig._internal.base.units import duration_text
from runrig._internal.supervisor.linux.kernel import open_memory_file

SLICE_BYTES = 2**20
_CURL_SCHEMES = ("http", "https", "ftp", "ftps")
# The task's user can read what these programs are given, so they get no more than they need.
_PASSED_ON = ("PATH", "CURL_CA_BUNDLE", "SSL_CERT_", "HADOOP_", "JAVA_")
_MAX_CAUSE_LENGTH = 500


def slices_of(descriptor: int) -> Iterator[bytes]:
    offset = 0
    while data := os.pread(descriptor, SLICE_BYTES, offset):
        offset += len(data)
        yield data


def create(name: str, mode: int) -> BinaryIO:
    """Create a file, replacing whatever has its name, and never writing through a link."""
    with contextlib.suppress(FileNotFoundError):
        os.unlink(name)
    return open(name, "x+b", opener=lambda path, flags: os.open(path, flags, mode))


def download(request: FetchRequest) -> None:
    """Get the request's file, from the cache, the local disk, curl or Hadoop."""
    scheme, separator, rest = request.uri.partition("://")
    if request.cached_mode is not None:
        assert request.cache_file is not None
        _save(request, slices_of(request.cache_file), request.cached_mode)
    elif not separator or request.uri.startswith("/"):
        _copy(request, _in_frameworks_home(request))
    elif scheme.lower() == "file":
        if not (path := rest.removeprefix("localhost")).startswith("/"):
            raise FetchError("a file URI needs an absolute path, as in file:///data/input")
        _copy(request, path)
    elif scheme.lower() in _CURL_SCHEMES:
        with contextlib.closing(_slices_from_curl(request)) as slices:
            _save(request, slices, 0o644)
    else:
        _run_hadoop(request)


def _save(request: FetchRequest, slices: Iterable[bytes], mode: int) -> None:
    with create(request.name, mode) as file:
        try:
            for data in slices:
                _check_size(request, file.tell() + len(data))
                file.write(data)
        except (FetchError, OSError):
            os.unlink(request.name)
            raise


def _check_size(request: FetchRequest, size: int) -> None:
    if size > request.download_limit:
        raise FetchError(
            f"it is larger than the {request.download_limit / 2**20:.1f} MB of disk that is left "
            "for the task"
        )


def _in_frameworks_home(request: FetchRequest) -> str:
    if request.frameworks_home is None and not request.uri.startswith("/"):
        raise FetchError("the path is relative, and the agent has no --frameworks_home")
    return os.path.join(request.frameworks_home or "", request.uri)


def _copy(request: FetchRequest, path: str) -> None:
    descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
    status = os.fstat(descriptor)
    if not stat.S_ISREG(status.st_mode):
        raise FetchError("it is not a regular file; pack a directory as an archive")
    _save(request, slices_of(descriptor), status.st_mode & 0o777 | stat.S_IRUSR)


def _environment() -> dict[str, str]:
    return {
        name: value
        for name, value in os.environ.items()
        if name.startswith(_PASSED_ON) or name.lower().endswith("_proxy")
    }


def _slices_from_curl(request: FetchRequest) -> Generator[bytes, None, None]:
    """Yield what curl downloads. The URI may hold a password, so it goes by standard input."""
    schemes = "=" + ",".join(_CURL_SCHEMES)
    argv = ["curl", "--disable", "--silent", "--show-error", "--fail", "--location", "--globoff"]
    argv += ["--no-buffer", "--proto", schemes, "--proto-redir", schemes, "--config", "-"]
    pipe = subprocess.PIPE
    bundles = [_bundle_with(request.cluster_certificates)] if request.cluster_certificates else []
    argv += [part for bundle in bundles for part in ("--cacert", f"/dev/fd/{bundle}")]
    try:
        curl = subprocess.Popen(
            argv,
            bufsize=0,
            stdin=pipe,
            stdout=pipe,
            stderr=pipe,
            env=_environment(),
            pass_fds=bundles,
        )
    except OSError as error:
        raise FetchError(f"the agent needs curl, and cannot run it: {error.strerror}") from None
    assert curl.stdin and curl.stdout and curl.stderr
    quoted = request.uri.replace("\\", "\\\\").replace('"', '\\"').replace(" ", "%20")
    with curl.stdin:
        curl.stdin.write(f'url = "{quoted}"\n'.encode())
    while select.select([curl.stdout], [], [], request.stall_seconds)[0]:
        if not (data := curl.stdout.read(SLICE_BYTES)):
            cause = curl.stderr.read()
            if curl.wait():
                raise FetchError(_tail(cause.partition(b"\n")[0]))
            return
        yield data
    raise FetchError(
        f"the download stalled for {duration_text(request.stall_seconds)} (--fetcher_stall_timeout)"
    )


def _bundle_with(certificates: str) -> int:
    """Return a descriptor of the system's authorities and these. curl takes only one such file."""
    bundle = open_memory_file(b"certificates")
    with open(bundle, "wb", closefd=False) as file:
        if system := os.environ.get("CURL_CA_BUNDLE") or ssl.get_default_verify_paths().cafile:
            file.writelines(slices_of(os.open(system, os.O_RDONLY)))
        file.write(f"\n{certificates}".encode())
    return bundle


def _run_hadoop(request: FetchRequest) -> None:
    with contextlib.suppress(FileNotFoundError):
        os.unlink(request.name)
    argv = [request.hadoop, "fs", "-copyToLocal", request.uri, os.path.abspath(request.name)]
    try:
        hadoop = subprocess.run(
            argv, stdin=subprocess.DEVNULL, capture_output=True, env=_environment(), check=False
        )
    except OSError as error:
        raise FetchError(
            f"its scheme needs {request.hadoop} (see --hadoop_home), which the agent cannot run: "
            f"{error.strerror}"
        ) from None
    if hadoop.returncode:
        raise FetchError(f"hadoop exited with {hadoop.returncode}: {_tail(hadoop.stderr)}")
    _check_size(request, os.stat(request.name).st_size)


def _tail(output: bytes) -> str:
    return " ".join(output.decode(errors="replace").split())[-_MAX_CAUSE_LENGTH:]
