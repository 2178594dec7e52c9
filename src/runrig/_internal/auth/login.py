"""How a client proves who it is, and checks whom it has reached.

The job commands import this on their fast path, so it needs only what Python has loaded anyway.
"""

from __future__ import annotations

import binascii
import fcntl
import json
import os

from runrig._internal.base.text_files import read_user_text

TYPE_CHECKING = False
if TYPE_CHECKING:
    import ssl
    from collections.abc import Callable, Mapping
    from typing import Any

MAX_FILE_BYTES = 2**20
_TLS_FIELDS = ("ca", "certificate", "client_certificate", "client_key")
_FORMS = 'write "PRINCIPAL SECRET", or {"principal": "...", "secret": "..."}'


class Credential:
    """A principal and its secret.

    `tls` has arguments for `tls_context`, if the server speaks TLS. An agent's credential may have
    a `metrics_secret`, for which it shows its metrics.
    """

    def __init__(
        self,
        principal: str,
        secret: str,
        tls: dict[str, str] | None = None,
        metrics_secret: str | None = None,
    ) -> None:
        if not principal or ":" in principal or not principal.isprintable():
            raise ValueError("a principal must be one line of text without a colon")
        if principal != principal.strip():
            raise ValueError("a principal must not begin or end with a space")
        if not all(each and each.isprintable() for each in {secret, metrics_secret} - {None}):
            raise ValueError("a secret must be one line of text")
        self.principal, self.secret, self.tls = principal, secret, tls or {}
        self.metrics_secret = metrics_secret

    @property
    def token(self) -> str:
        """The pair in base64, as HTTP basic authentication sends it."""
        pair = f"{self.principal}:{self.secret}".encode()
        return binascii.b2a_base64(pair, newline=False).decode()

    def as_json(self) -> str:
        fields = {"principal": self.principal, "secret": self.secret, **self.tls}
        if self.metrics_secret:
            fields["metrics_secret"] = self.metrics_secret
        return json.dumps(fields) + "\n"


class Login:
    """What a client uses for one server: `headers` for each request, and perhaps a TLS context."""

    def __init__(
        self, credential: Credential | None = None, tls: ssl.SSLContext | None = None
    ) -> None:
        self.principal = credential.principal if credential else None
        self.headers = {"Authorization": f"Basic {credential.token}"} if credential else {}
        self.tls = tls


def find(
    host: str,
    port: int,
    *,
    https: bool = False,
    credential: Credential | None = None,
    stored: Callable[[], Credential | None] = lambda: None,
) -> Login:
    """Return the login for a server.

    The credential is the one given, or else a local server's token, or else RUNRIG_CREDENTIAL, or
    else the one that is `stored` for this server. Raises ValueError if a file that the user named
    is wrong.
    """
    if credential is None and (token := local_token(host, port)):
        return Login(token, tls_context(**token.tls) if token.tls else None)
    if credential is None:
        path = os.environ.get("RUNRIG_CREDENTIAL")
        credential = read_credential(path) if path else stored()
    return showing(credential, https=https)


def showing(credential: Credential | None, *, https: bool = False) -> Login:
    """Return the login that shows this credential, in TLS if it or the variables say so."""
    if credential and credential.tls:
        return Login(credential, tls_context(**credential.tls))
    if (authority := named_authority()) is not None:
        return Login(credential, tls_context(authority))
    if os.environ.get("LIBPROCESS_SSL_ENABLED") in ("1", "true"):
        return Login(credential, _libprocess_context())
    return Login(credential, tls_context() if https else None)


def named_authority() -> str | None:
    """Return the CA that RUNRIG_CA names, as PEM text."""
    path = os.environ.get("RUNRIG_CA")
    return _read(path, "RUNRIG_CA") if path else None


def for_executor() -> Login:
    """Return an executor's login for its agent, which has left it in the environment."""
    certificate = os.environ.get("RUNRIG_AGENT_CERTIFICATE")
    login = Login(None, tls_context(certificate=certificate) if certificate else None)
    if token := os.environ.get("MESOS_EXECUTOR_AUTHENTICATION_TOKEN"):
        login.headers["Authorization"] = f"Bearer {token}"
    return login


def tls_context(
    ca: str | None = None,
    certificate: str | None = None,
    client_certificate: str | None = None,
    client_key: str | None = None,
) -> ssl.SSLContext:
    """Return a client's TLS context.

    It trusts `ca`, or the server of `certificate` under any name, or else the system's authorities.
    Those two are PEM text. The others are the paths of files, for a server that demands them.
    """
    import ssl

    context = (
        _context_with_certificate(client_certificate, client_key) if client_certificate else None
    )
    trusted = certificate or ca
    try:
        if context is None:
            context = ssl.create_default_context(cadata=trusted)
        elif trusted:
            context.load_verify_locations(cadata=trusted)
        else:
            context.load_default_certs()
    except (ssl.SSLError, TypeError, ValueError):
        raise ValueError("the cluster's CA is not a certificate in PEM form") from None
    if certificate:
        context.check_hostname = False
        context.verify_flags = ssl.VERIFY_X509_PARTIAL_CHAIN
    return context


def _context_with_certificate(certificate: str, key: str | None) -> ssl.SSLContext:
    import ssl

    from runrig._internal.auth.certificate_series import CertificateSeries, RenewingContext

    context = RenewingContext(ssl.PROTOCOL_TLS_CLIENT)
    try:
        context.use_series(CertificateSeries(certificate, key))
    except OSError as error:
        raise ValueError(f"cannot use {certificate}: {error.strerror}") from None
    return context


def _libprocess_context() -> ssl.SSLContext:
    """Return the TLS context that the LIBPROCESS_SSL_* variables describe.

    Unlike Mesos's own commands, a client always checks whom it gives its secret to.
    """
    ca_file, own, key = (
        os.environ.get(f"LIBPROCESS_SSL_{name}_FILE") or None for name in ("CA", "CERT", "KEY")
    )
    ca = _read(ca_file, "LIBPROCESS_SSL_CA_FILE") if ca_file else None
    context = tls_context(ca, None, key and own, key)
    if directory := os.environ.get("LIBPROCESS_SSL_CA_DIR"):
        context.load_verify_locations(capath=directory)
    elif own and not ca:  # A small cluster may share one certificate that signs itself.
        context.load_verify_locations(
            cadata=tls_certificates(_read(own, "LIBPROCESS_SSL_CERT_FILE"))
        )
    return context


def tls_certificates(pem: str) -> str:
    """Return only the certificates of PEM text that may hold a key too."""
    begin, end = "-----BEGIN CERTIFICATE-----", "-----END CERTIFICATE-----"
    return "".join(f"{begin}{part.partition(end)[0]}{end}\n" for part in pem.split(begin)[1:])


def read_credential(path: str, named_by: str = "RUNRIG_CREDENTIAL") -> Credential:
    text = _read(path, named_by)
    try:
        return parse_credential(text)
    except ValueError as error:
        raise ValueError(f"{path} ({named_by}) holds no credential: {error}") from None


def parse_credential(text: str) -> Credential:
    credentials = parse_credentials(text)
    if len(credentials) != 1:
        raise ValueError(f"it must have one credential, and has {len(credentials)}; {_FORMS}")
    return credentials[0]


def parse_credentials(text: str) -> list[Credential]:
    """Parse Mesos's JSON, for one credential or many, or a pair on each line.

    Its ValueError shows none of the text.
    """
    if text.lstrip().startswith(("{", "[")):
        return _from_json(text)
    credentials = []
    for number, line in enumerate(text.splitlines(), 1):
        if (words := line.split()) and not words[0].startswith("#"):
            if len(words) != 2:
                raise ValueError(f"line {number} does not have two words; {_FORMS}")
            credentials.append(Credential(words[0], words[1]))
    return credentials


def _from_json(text: str) -> list[Credential]:
    try:
        document = json.loads(text, object_pairs_hook=_without_repeats)
    except json.JSONDecodeError as error:
        raise ValueError(f"line {error.lineno} is not JSON ({error.msg})") from None
    except RecursionError:
        raise ValueError("its JSON is nested too deeply") from None
    entries = document.get("credentials", [document]) if isinstance(document, dict) else document
    credentials = []
    for number, entry in enumerate(entries if isinstance(entries, list) else [None], 1):
        credentials.append(
            credential_of(entry if isinstance(entry, dict) else {}, f"entry {number}")
        )
    return credentials


def credential_of(fields: Mapping[str, Any], subject: str = "it") -> Credential:
    """Return the credential that has these fields. A ValueError calls them `subject`."""
    tls = {name: fields[name] for name in _TLS_FIELDS if name in fields}
    values = [fields.get("principal"), fields.get("secret"), *tls.values()]
    values.append(fields.get("metrics_secret", ""))
    if not all(isinstance(value, str) for value in values):
        raise ValueError(f'{subject} needs a "principal" and a "secret", as strings')
    return Credential(fields["principal"], fields["secret"], tls, fields.get("metrics_secret"))


def _without_repeats(pairs: list[tuple[str, object]]) -> dict[str, object]:
    """Build a JSON object, but refuse two entries that have run together: one would be lost."""
    names = [name for name, _ in pairs]
    for name in ("credentials", "principal", "secret"):
        if names.count(name) > 1:
            raise ValueError(f'"{name}" is given twice in one object')
    return dict(pairs)


def _read(path: str, variable: str) -> str:
    try:
        text = read_user_text(os.path.expanduser(path.removeprefix("file://")), MAX_FILE_BYTES + 1)
    except OSError as error:
        raise ValueError(f"cannot read the file that {variable} names: {error.strerror}") from None
    except UnicodeDecodeError:
        raise ValueError(f"{path} ({variable}) is not UTF-8 text; save it as UTF-8") from None
    if len(text) > MAX_FILE_BYTES:
        raise ValueError(f"{path} ({variable}) is over the limit of {MAX_FILE_BYTES >> 20} MiB")
    return text


def token_path(host: str, port: int) -> str:
    """Return where a local server leaves its token.

    It is the same for all of a user's processes, whatever their environment.
    """
    ip = "127.0.0.1" if host in ("localhost", "0.0.0.0") else host
    return f"/tmp/runrig-{os.geteuid()}/{ip}:{port}"


def local_token(host: str, port: int) -> Credential | None:
    """Return the token of a server that this user runs at that address, if there is one.

    A server holds a lock on its token, so one that a dead server left is passed over.
    """
    try:
        descriptor = os.open(token_path(host, port), os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
    except OSError:
        return None
    try:
        if os.fstat(descriptor).st_uid == os.geteuid():
            fcntl.flock(descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB)
        return None
    except BlockingIOError:
        return parse_credential(os.read(descriptor, MAX_FILE_BYTES).decode())
    finally:
        os.close(descriptor)
