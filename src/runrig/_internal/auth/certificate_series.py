"""A certificate file that also holds the certificates which follow it, for the same key.

Browsers refuse a long-lived certificate, and a server that could sign its own would need the
authority's key. So all are signed in advance, and each is shown when its time comes.
"""

import bisect
import contextlib
import functools
import itertools
import os
import re
import ssl
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

_SUCCESSOR = "SUCCESSOR CERTIFICATE"  # Other programs pass over a block with this label.
_KEY = r"-----BEGIN [A-Z ]*PRIVATE KEY-----.*?PRIVATE KEY-----\n?"
_CERTIFICATES_PINNED = 20  # Far more years than one process lives.


class DatedCertificate(NamedTuple):
    """A certificate, and the Unix times between which it is valid."""

    pem: str
    start: float
    end: float


def as_successor(certificate: str) -> str:
    """Relabel a PEM certificate as one that follows the file's first."""
    return certificate.replace("CERTIFICATE-----", f"{_SUCCESSOR}-----")


class CertificateSeries:
    """A file's certificates, and when each takes over from the one before.

    The file is read once, so that what a server shows is what it has told others to expect. Raises
    OSError, or ValueError if a successor is damaged.
    """

    def __init__(self, certificate: str | Path, key: str | Path | None = None) -> None:
        self._files = certificate, key
        text = _read(certificate)
        chain, successors = _blocks(text, "CERTIFICATE"), _blocks(text, _SUCCESSOR)
        self._certificates = chain[:1] + successors
        self._changes: list[float] = []
        if successors:
            # In the middle of the overlap, so that a client's clock may be wrong either way.
            pairs = itertools.pairwise(self.dated)
            self._changes = [(earlier.end + later.start) / 2 for earlier, later in pairs]
            self._issuers = "".join(chain[1:])
            self._key = "".join(re.findall(_KEY, _read(key) if key else text, re.DOTALL))

    @functools.cached_property
    def dated(self) -> list[DatedCertificate]:
        """The certificates with their dates. Raises ValueError if one cannot be parsed."""
        from cryptography import x509

        read = ((pem, x509.load_pem_x509_certificate(pem.encode())) for pem in self._certificates)
        return [
            DatedCertificate(
                pem, each.not_valid_before_utc.timestamp(), each.not_valid_after_utc.timestamp()
            )
            for pem, each in read
        ]

    def current_index(self) -> int:
        """Return the index of the certificate to show now."""
        return bisect.bisect(self._changes, time.time())

    def pinned(self) -> str:
        """Return the certificates that a client must accept for as long as this server runs."""
        index = self.current_index()
        return "".join(self._certificates[max(0, index - 1) : index + _CERTIFICATES_PINNED])

    def load(self, context: ssl.SSLContext, index: int) -> None:
        """Make the context show the certificate with this index."""
        if not self._changes:
            context.load_cert_chain(*self._files, password="")
            return
        with _piped(self._certificates[index] + self._issuers) as chain, _piped(self._key) as key:
            context.load_cert_chain(chain, key, password="")


class RenewingContext(ssl.SSLContext):
    """A TLS context that always shows the current certificate of a series.

    It reads the clock for each connection, since a timer would miss a clock that is set.
    """

    _series: CertificateSeries | None = None

    def use_series(self, series: CertificateSeries) -> None:
        """Take the place of `load_cert_chain`, and raise its errors."""
        self._series, self._index, self._lock = series, -1, threading.Lock()
        self._load_current()

    def wrap_bio(self, *arguments: Any, **options: Any) -> ssl.SSLObject:
        self._load_current()
        return super().wrap_bio(*arguments, **options)

    def wrap_socket(self, *arguments: Any, **options: Any) -> ssl.SSLSocket:
        self._load_current()
        return super().wrap_socket(*arguments, **options)

    def _load_current(self) -> None:
        if self._series:
            with self._lock:
                if (index := self._series.current_index()) != self._index:
                    self._series.load(self, index)
                    self._index = index


def _read(path: str | Path) -> str:
    return Path(path).read_text("ascii", "ignore")


def _blocks(text: str, label: str) -> list[str]:
    bodies = re.findall(f"-----BEGIN {label}-----(.*?)-----END {label}-----", text, re.DOTALL)
    return [f"-----BEGIN CERTIFICATE-----{body}-----END CERTIFICATE-----\n" for body in bodies]


@contextlib.contextmanager
def _piped(text: str) -> Iterator[str]:
    """Yield a path that reads as the text. OpenSSL takes only files; keys must stay off disk."""
    reading, writing = os.pipe2(os.O_CLOEXEC | os.O_NONBLOCK)
    with open(reading, "rb"):
        with open(writing, "w") as pipe:
            pipe.write(text)
        yield f"/proc/self/fd/{reading}"
