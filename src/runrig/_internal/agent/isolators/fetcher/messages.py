"""What the agent and the fetcher's worker tell each other, as JSON."""

from dataclasses import dataclass


class FetchError(Exception):
    """A fetch has failed. The text is for the task's owner."""


@dataclass(frozen=True, kw_only=True)
class FetchRequest:
    """Tells a worker to fetch one URI."""

    uri: str
    name: str  # Of the file, relative to the sandbox.
    executable: bool
    extract: bool
    sandbox: str
    container_id: str
    volumes: dict[str, str]  # Their directories, by the place of their links in the sandbox.
    account: tuple[int, int, list[int]] | None
    stall_seconds: float
    cluster_certificates: str  # In PEM. They are trusted beside the system's.
    frameworks_home: str | None
    hadoop: str
    download_limit: int
    disk: int  # The task's, in bytes; 0 if it has none.
    unpacked: int  # By the task's earlier URIs.
    cache_file: int | None  # A descriptor.
    cache_limit: int
    cached_mode: int | None  # Set if `cache_file` is to be read; otherwise it is to be filled.
    upload_file: int | None = None  # A descriptor: the archive to unpack, in place of the URI's.


@dataclass(frozen=True, kw_only=True)
class FetchResult:
    """The worker's answer. `unpacked` is in bytes."""

    failure: str | None = None
    unpacked: int = 0
    cached_mode: int | None = None  # Set if the cache file was filled.
