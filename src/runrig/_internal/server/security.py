"""The flags that say who is let in, and the guard that follows from them.

The defaults follow from the address. On loopback no credentials are demanded, and the kernel says
which user is calling. Beyond it, or with a local token, every class of routes demands them, and a
server that has none refuses to start. `--insecure` turns off both the kernel's check and the demand
beyond loopback. An `--authenticate_*` flag overrides the default for its own routes.
docs/security.md has the rules as an operator sees them.
"""

import contextlib
import functools
import json
import os
import secrets
import ssl
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import ClassVar

import msgspec

from runrig._internal.auth import login as login
from runrig._internal.auth import tokens
from runrig._internal.auth.acls import Acls, document
from runrig._internal.auth.credentials import (
    METRICS_PRINCIPAL,
    CredentialsFile,
    published,
    write_privately,
)
from runrig._internal.auth.login import Credential, Login
from runrig._internal.base.errors import StartupError
from runrig._internal.flags import Parser, flag, parsers
from runrig._internal.flags.parsers import BOOLEAN
from runrig._internal.net.http_server.guard import Access, Guard
from runrig._internal.server.config import ServerConfig
from runrig._internal.server.tls import TlsConfig

_NEW_KEY_BYTES = 32


class _Endpoints(msgspec.Struct, forbid_unknown_fields=True):
    paths: frozenset[str] = frozenset()


class _Firewall(msgspec.Struct, forbid_unknown_fields=True):
    disabled_endpoints: _Endpoints = msgspec.field(default_factory=_Endpoints)


def _disabled_paths(text: str) -> frozenset[str]:
    rules = msgspec.json.decode(parsers.json_document(text), type=_Firewall)
    return rules.disabled_endpoints.paths


def _one_credential(path: Path) -> CredentialsFile:
    file = CredentialsFile(path)
    if len(file.credentials) > 1:
        raise ValueError(f"{path} has {len(file.credentials)} credentials; an agent needs just one")
    return file


def _key(path: Path) -> bytes:
    try:
        key = path.read_bytes()
    except OSError as error:
        raise ValueError(f"cannot read {path} ({error.strerror})") from None
    if not key.strip() or b"-----BEGIN" in key or key.startswith((b"ssh-", b"ecdsa-")):
        raise ValueError(f"{path} must hold random bytes, as from `openssl rand -hex 32`")
    return key


_ACLS = Parser("JSON", lambda text: document.parse(parsers.json_document(text)), document.show)
_FIREWALL = Parser(
    "JSON",
    _disabled_paths,
    lambda paths: json.dumps({"disabled_endpoints": {"paths": sorted(paths)}}),
)
_CREDENTIALS = parsers.secret_file(CredentialsFile, lambda file: f"file://{file.path}")
_BASIC = parsers.choice("basic")


def _switch(whom: str) -> bool | None:
    """Declare an `authenticate_*` flag."""
    return flag(None, BOOLEAN, f"Demand credentials of {whom}. Default: on, except on loopback.")


@dataclass(frozen=True, kw_only=True)
class SecuredConfig(ServerConfig, TlsConfig):
    """The flags of authentication that both servers have.

    A realm is a class of routes with an `authenticate_*` flag of its own. One that was not given
    has its default once the config is made.
    """

    _REALMS: ClassVar[tuple[Access, ...]]

    insecure: bool = flag(
        False,
        BOOLEAN,
        "Authenticate only what a flag asks for, and trust every local user: whoever can connect"
        " can then run any code.",
    )
    authenticate_http_readonly: bool | None = _switch("requests to endpoints that only read")
    authenticate_http_readwrite: bool | None = _switch("/api/v1 and endpoints that change things")
    http_authenticators: str = flag("basic", _BASIC, "How HTTP clients authenticate.")
    acls: Acls = flag(Acls(), _ACLS, "Who may do what.")
    firewall_rules: frozenset[str] = flag(frozenset(), _FIREWALL, "Endpoints to turn off.")
    allowed_hosts: frozenset[str] = flag(
        frozenset(), parsers.NAMES, "More names by which clients without credentials may call."
    )
    local_token: Credential | None = field(default=None, repr=False)

    def __post_init__(self) -> None:
        super().__post_init__()
        by_default = bool(self.local_token) or self._is_exposed
        for realm in self._REALMS:
            if getattr(self, realm.value) is None:
                object.__setattr__(self, realm.value, by_default)

    @property
    def _is_exposed(self) -> bool:
        return not (self.on_loopback or self.insecure)

    @property
    def tells_users_apart(self) -> bool:
        """Whether the kernel is asked who a caller without credentials is."""
        return self.on_loopback and not self.insecure and bool(self.open_realms)

    @property
    def accepted_credentials(self) -> CredentialsFile | None:
        """The credentials with which callers may authenticate."""
        raise NotImplementedError

    @property
    def executor_key(self) -> bytes | None:
        return None

    @property
    def scraper(self) -> Credential | None:
        """The credential that may read only metrics, if it is not among the accepted ones."""
        return None

    @property
    def open_realms(self) -> list[Access]:
        """The realms that demand no credentials."""
        return [realm for realm in self._REALMS if not getattr(self, realm.value)]

    @functools.cached_property
    def guard(self) -> Guard:
        demanded = [realm for realm in self._REALMS if realm not in self.open_realms]
        if {Access.READ, Access.WRITE, Access.FRAMEWORK} & set(demanded):
            demanded.append(Access.USER)
        names = ("localhost", self.effective_hostname, *self.allowed_hosts)
        return Guard(
            tls=self.server_context(),
            allow_plain=self.tls_allow_plain,
            own_clients_tls=self.own_clients_tls(),
            acls=self.acls,
            demanded=demanded,
            credentials=self.accepted_credentials,
            local_token=self.local_token,
            scraper=self.scraper,
            executor_key=self.executor_key,
            hosts=frozenset(name.lower().partition(":")[0].removesuffix(".") for name in names),
            disabled_paths=self.firewall_rules,
            open_to_unauthenticated=bool(set(self.open_realms) - {Access.READ, Access.AGENT}),
            trusted_uids=frozenset({0, os.geteuid()}) if self.tells_users_apart else None,
        )

    @contextlib.contextmanager
    def token_published(self, port: int) -> Iterator[None]:
        """Let this user's clients find the local token, if there is one."""
        with contextlib.ExitStack() as stack:
            if token := self.local_token:
                with_tls = Credential(token.principal, token.secret, self.guard.own_clients_tls)
                stack.enter_context(published(with_tls, self.ip, port))
            yield

    def security_warnings(self) -> list[str]:
        warnings = [f"--acls: {name} has no effect" for name in self.acls.ignored]
        if (file := self.accepted_credentials) and file.is_open_to_others:
            warnings.append(f"Other users can read {file.path}; run chmod 600 on it")
        if self.accepted_credentials and not (self.tls_cert or self.on_loopback):
            warnings.append("Secrets cross the network in the clear; add --tls_cert")
        return warnings

    def _refuse_without(self, flag_name: str) -> None:
        """Refuse to start if credentials are needed, and the flag of this name gave none."""
        if self.accepted_credentials or self.local_token:
            return
        for realm in self._REALMS:
            if getattr(self, realm.value) and realm is not Access.EXECUTOR:
                raise StartupError(f"--{realm.value} needs --{flag_name}=FILE")
        if self._is_exposed:
            raise StartupError(
                f"--ip={self.ip} would let other machines run any code here; give"
                " it credentials (`runrig init` makes them), or add --insecure on a trusted network"
            )


@dataclass(frozen=True, kw_only=True)
class MasterSecurity(SecuredConfig):
    """The master's flags of authentication."""

    _REALMS = (Access.READ, Access.WRITE, Access.FRAMEWORK, Access.AGENT)

    credentials: CredentialsFile | None = flag(
        None, _CREDENTIALS, "The principals and secrets of users, frameworks and agents."
    )
    authenticate_http_frameworks: bool | None = _switch("frameworks")
    authenticate_agents: bool | None = _switch("agents")
    http_framework_authenticators: str = flag("basic", _BASIC, "How frameworks authenticate.")

    def __post_init__(self) -> None:
        self._refuse_without("credentials")
        super().__post_init__()

    @property
    def accepted_credentials(self) -> CredentialsFile | None:
        return self.credentials

    def security_warnings(self) -> list[str]:
        warnings = super().security_warnings() + self.certificate_warnings(for_browsers=True)
        if self.credentials and not self.acls.rules and self.acls.permissive:
            warnings.append("There are no --acls, so any principal can run tasks as any user")
        return warnings


@dataclass(frozen=True, kw_only=True)
class AgentSecurity(SecuredConfig):
    """The agent's flags of authentication, both of its callers and to its master."""

    _REALMS = (Access.READ, Access.WRITE, Access.EXECUTOR)

    credential: CredentialsFile | None = flag(
        None,
        parsers.secret_file(_one_credential, _CREDENTIALS.show),
        "The principal and secret with which to join the master.",
    )
    http_credentials: CredentialsFile | None = flag(
        None, _CREDENTIALS, "The principals and secrets of those who call this agent directly."
    )
    authenticate_http_executors: bool | None = _switch("executors")
    jwt_secret_key: bytes | None = flag(
        None,
        parsers.secret_file(_key),
        "The key that signs executors' tokens. Default: one that is made in the work directory.",
    )
    tls_verify_master: bool = flag(True, BOOLEAN, "Check the master's certificate and name.")

    def __post_init__(self) -> None:
        if self.credential is None:  # With one, callers can come through the master.
            self._refuse_without("http_credentials")
        super().__post_init__()
        self._master_context  # noqa: B018 (a wrong file is reported now)

    @property
    def accepted_credentials(self) -> CredentialsFile | None:
        return self.http_credentials

    @property
    def scraper(self) -> Credential | None:
        secret = self.credential.credentials[0].metrics_secret if self.credential else None
        return Credential(METRICS_PRINCIPAL, secret) if secret else None

    @functools.cached_property
    def executor_key(self) -> bytes | None:
        """The key that signs executors' tokens. It is kept on disk, as they outlive the agent."""
        if self.jwt_secret_key or len(self.open_realms) == len(self._REALMS):
            return self.jwt_secret_key
        path = self.work_dir / "meta" / "executor.key"
        try:
            if not path.exists():
                path.parent.mkdir(parents=True, exist_ok=True)
                write_privately(path, secrets.token_hex(_NEW_KEY_BYTES))
            return _key(path)
        except (OSError, ValueError) as error:
            raise StartupError(f"cannot keep a key in {path} ({error}); check --work_dir") from None

    def executor_environment(
        self, framework_id: str, executor_id: str, container_id: str
    ) -> dict[str, str]:
        """Return the variables that a custom executor needs to call this agent."""
        variables = {}
        if key := self.executor_key:
            token = tokens.for_executor(key, framework_id, executor_id, container_id)
            variables["MESOS_EXECUTOR_AUTHENTICATION_TOKEN"] = token
        if self.own_certificate:
            variables["RUNRIG_AGENT_CERTIFICATE"] = self.own_certificate
        return variables

    def login(self, host: str, port: int) -> Login:
        """Return the agent's login for a master."""
        if self.credential:
            self.credential.refresh()
        credential = self.credential.credentials[0] if self.credential else self.local_token
        return Login(credential, self._master_context)

    @functools.cached_property
    def _master_context(self) -> ssl.SSLContext | None:
        if self.local_token and self.tls_cert:
            return login.tls_context(**self.own_clients_tls())
        ca = self.credential.credentials[0].tls.get("ca") if self.credential else None
        if not (ca or self.tls_ca or self.tls_cert):
            return None
        return self.client_context(ca, verify=self.tls_verify_master)

    def security_warnings(self) -> list[str]:
        warnings = super().security_warnings() + self.certificate_warnings(for_browsers=False)
        if self.credential and self.credential.is_open_to_others:
            warnings.append(f"Other users can read {self.credential.path}; run chmod 600 on it")
        if self.credential and not (self._master_context or self.on_loopback):
            warnings.append("The credential crosses the network in the clear; add --tls_ca")
        if self._master_context and not self._master_context.verify_mode:
            warnings.append(
                "The master's certificate is not checked, so another machine could pose as it;"
                " set LIBPROCESS_SSL_VERIFY_SERVER_CERT=1 or --tls_verify_master"
            )
        return warnings
