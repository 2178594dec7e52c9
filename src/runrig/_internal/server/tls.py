"""The flags of TLS, and the contexts that follow from them."""

import contextlib
import functools
import ssl
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from runrig._internal.auth.certificate_series import CertificateSeries, RenewingContext
from runrig._internal.base.errors import StartupError
from runrig._internal.flags import flag
from runrig._internal.flags.parsers import BOOLEAN, PATH, TEXT, choice

_DAY = 86400
_APPLES_LIMIT_DAYS = 825  # For a server's certificate, even under an authority that the user added.
_NOTICE_DAYS = 30


@dataclass(frozen=True, kw_only=True)
class TlsConfig:
    """The --tls_* flags."""

    tls_cert: Path | None = flag(None, PATH, "Speak TLS, with the certificate chain in this file.")
    tls_key: Path | None = flag(None, PATH, "The certificate's key, if that file does not hold it.")
    tls_ca: Path | None = flag(
        None, PATH, "The file or directory of the authorities to trust, instead of the system's."
    )
    tls_require_client_cert: bool = flag(
        False, BOOLEAN, "Admit only clients with a certificate that --tls_ca signed."
    )
    tls_allow_plain: bool = flag(False, BOOLEAN, "Serve plain HTTP too, on the same port.")
    tls_min_version: str = flag("1.2", choice("1.2", "1.3"), "The oldest version of TLS to accept.")
    tls_ciphers: str | None = flag(None, TEXT, "The ciphers of TLS 1.2, as an OpenSSL list.")

    def server_context(self) -> ssl.SSLContext | None:
        """Return the context to listen with, or None without --tls_cert."""
        if self.tls_cert is None:
            if self.tls_key or self.tls_require_client_cert:
                raise StartupError("--tls_key and --tls_require_client_cert need --tls_cert")
            return None
        context = self._configured(RenewingContext(ssl.PROTOCOL_TLS_SERVER))
        if self.tls_require_client_cert:
            self._load_authorities(context)
            context.verify_mode = ssl.CERT_REQUIRED
        return context

    def client_context(self, ca: str | None, *, verify: bool) -> ssl.SSLContext:
        """Return the context to dial with. `ca` is PEM text, which takes the place of --tls_ca."""
        context = self._configured(RenewingContext(ssl.PROTOCOL_TLS_CLIENT))
        if ca:
            try:
                context.load_verify_locations(cadata=ca)
            except (ssl.SSLError, TypeError, ValueError):
                raise StartupError('the "ca" in --credential is not a PEM certificate') from None
        elif verify:
            self._load_authorities(context)
        else:
            context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
        return context

    @functools.cached_property
    def own_certificate(self) -> str | None:
        """This server's certificate and its successors, for clients that use a name it may lack."""
        return self._series.pinned() if self.tls_cert else None

    def certificate_warnings(self, *, for_browsers: bool) -> list[str]:
        try:
            dated = self._series.dated if self.tls_cert else []
        except ValueError:  # OpenSSL reads some certificates that `cryptography` does not.
            return []
        if not dated:
            return []
        last, advice = dated[-1], "replace it, as with `runrig init DIR --renew`"
        if last.end < time.time() + _NOTICE_DAYS * _DAY:
            day = time.strftime("%Y-%m-%d", time.gmtime(last.end))
            return [f"Clients refuse {self.tls_cert} after {day}; {advice}"]
        if for_browsers and last.end - last.start > _APPLES_LIMIT_DAYS * _DAY:
            cause = f"it lasts over {_APPLES_LIMIT_DAYS} days"
            return [f"Safari refuses {self.tls_cert}, because {cause}; {advice}"]
        return []

    def own_clients_tls(self) -> dict[str, str]:
        """Return the `tls` of a credential for a client of the same user, on this machine."""
        fields = {"certificate": self.own_certificate}
        if self.tls_require_client_cert:
            fields["client_certificate"] = str(self.tls_cert)
            fields["client_key"] = str(self.tls_key or self.tls_cert)
        return {name: value for name, value in fields.items() if value}

    def _configured(self, context: RenewingContext) -> ssl.SSLContext:
        context.minimum_version = ssl.TLSVersion[f"TLSv{self.tls_min_version.replace('.', '_')}"]
        if self.tls_ciphers:
            try:
                context.set_ciphers(self.tls_ciphers)
            except ssl.SSLError:
                raise StartupError("--tls_ciphers names no cipher that OpenSSL has") from None
        if self.tls_cert:
            with self._explaining_bad_files():
                context.use_series(self._series)
        return context

    @functools.cached_property
    def _series(self) -> CertificateSeries:
        assert self.tls_cert
        with self._explaining_bad_files():
            return CertificateSeries(self.tls_cert, self.tls_key)

    @contextlib.contextmanager
    def _explaining_bad_files(self) -> Iterator[None]:
        files = " and ".join(str(path) for path in (self.tls_cert, self.tls_key) if path)
        try:
            yield
        except ssl.SSLError as error:
            raise StartupError(
                "--tls_cert and --tls_key need a PEM certificate and its unencrypted key,"
                f" which are not in {files} ({error.reason or 'no PEM'})"
            ) from None
        except OSError as error:
            raise StartupError(f"--tls_cert: cannot read {files} ({error.strerror})") from None
        except ValueError:
            raise StartupError(f"--tls_cert: a certificate in {self.tls_cert} is damaged") from None

    def _load_authorities(self, context: ssl.SSLContext) -> None:
        try:
            if self.tls_ca is None:
                context.load_default_certs()
            elif self.tls_ca.is_dir():
                context.load_verify_locations(capath=self.tls_ca)
            else:
                context.load_verify_locations(self.tls_ca)
        except OSError as error:
            cause = (
                "it has no PEM certificate" if isinstance(error, ssl.SSLError) else error.strerror
            )
            raise StartupError(f"--tls_ca: cannot use {self.tls_ca} ({cause})") from None
