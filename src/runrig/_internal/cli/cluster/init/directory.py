"""The files of `runrig init`. Each subdirectory goes to another kind of machine or person."""

import contextlib
import fcntl
import json
import os
import re
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from runrig._internal.auth.acls import QUEUE_PRINCIPAL, document
from runrig._internal.auth.credentials import (
    METRICS_PRINCIPAL,
    CredentialsFile,
    new_secret,
    write_privately,
)
from runrig._internal.auth.login import Credential
from runrig._internal.base.text_files import read_value
from runrig._internal.cli.cluster.init import certificates, policy
from runrig._internal.net.address import ZOOKEEPER_SCHEME, parse_zookeeper

# No master has this name, so the key that every agent holds cannot pose as one.
AGENTS_NAME = "agent.runrig.invalid"
_ZOOKEEPER_USER = "runrig"


class Renewal(NamedTuple):
    """What a renewal changed besides the servers' certificates."""

    constraints: bool
    metrics_secret: bool
    zookeeper_password: bool


def user_name(text: str) -> str:
    """Return `text` if it can name a user of the cluster, or raise ValueError."""
    if not re.fullmatch(r"[A-Za-z0-9_][A-Za-z0-9_.@-]{0,63}", text):
        raise ValueError(f"{text!r} is not a Unix user's name")
    if text in (QUEUE_PRINCIPAL, METRICS_PRINCIPAL, policy.AGENT_PRINCIPAL):
        raise ValueError(f"{text} is a name that Runrig uses itself")
    return text


class Directory:
    """The directory that `runrig init` makes. Its methods raise ValueError or OSError."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self.authority, self.authority_key = root / "ca.pem", root / "ca.key"
        self.clients_authority = root / "credentials-ca.pem"
        self.metrics_secret = root / "metrics.secret"
        self.master, self.agent, self.users = root / "master", root / "agent", root / "users"
        self.credentials, self.zookeeper = self.master / "credentials", self.master / "zk"
        self.master_acls, self.agent_acls = self.master / "acls.json", self.agent / "acls.json"
        self.master_tls, self.agent_tls = self.master / "tls.pem", self.agent / "tls.pem"
        self.agent_credential = self.agent / "credential"

    def user_file(self, name: str) -> Path:
        return self.users / f"{name}.credential"

    def create(self, names: list[str], operator: str, zookeeper: str | None) -> None:
        """Write a new cluster's files. All is made aside first, so a failure leaves nothing."""
        self.root.mkdir(0o755, parents=True, exist_ok=True)
        with self._locked(), tempfile.TemporaryDirectory(dir=self.root) as aside:
            draft = Directory(Path(aside))
            draft._fill(names, operator, zookeeper)
            made = sorted(draft.root.iterdir())
            for path in made:
                if os.path.lexists(self.root / path.name):
                    raise ValueError(
                        f"{self.root / path.name} exists already, and nothing was changed;"
                        " use --add-user or --renew, or name another directory"
                    )
            for path in made:
                path.rename(self.root / path.name)

    def add_user(self, name: str, *, operator: bool) -> None:
        """Give a user a credential. With `operator`, a new or existing user becomes one."""
        self._check_made()
        with self._locked():
            known = CredentialsFile(self.credentials).credentials
            is_new = all(credential.principal != name for credential in known)
            if not (is_new or operator):
                raise ValueError(
                    f"{name} is a user already; for a new secret, first delete their line from"
                    f" {self.credentials}"
                )
            acls = self._acls_with_operator(name) if operator else None
            if is_new:
                self._add_principal(name, self.user_file(name))
            if acls:
                write_privately(self.master_acls, acls)

    def renew(self, names: list[str] | None) -> Renewal:
        """Issue new certificates, by default for the same names.

        What an earlier release did not make is added.
        """
        self._check_made()
        with self._locked():
            before, key = read_value(self.authority), read_value(self.authority_key)
            authority = certificates.reissue(before, key, None)
            names = names or certificates.names_in(read_value(self.master_tls), "master/tls.pem")
            zookeeper = read_value(self.zookeeper) if self.zookeeper.exists() else None
            protected = zookeeper and _with_password(zookeeper)
            added_scraper = self._add_scraper()
            self._write_certificates(authority, key, names)
            if protected != zookeeper:
                write_privately(self.zookeeper, f"{protected}\n")
            old, new = map(certificates.constraints_of, (before, read_value(self.authority)))
        return Renewal(old != new, added_scraper, protected != zookeeper)

    def _fill(self, names: list[str], operator: str, zookeeper: str | None) -> None:
        for directory in (self.master, self.agent, self.users):
            directory.mkdir(0o700)
        authority, key = certificates.new_authority()
        write_privately(self.authority_key, key)
        self._write_certificates(authority, key, names)
        self.authority.chmod(0o644)
        write_privately(self.master_acls, _acls_text(policy.for_masters(operator)))
        write_privately(self.agent_acls, _acls_text(policy.for_agents()))
        write_privately(self.credentials, "")
        self._add_principal(policy.AGENT_PRINCIPAL, self.agent_credential)
        self._add_principal(operator, self.user_file(operator))
        self._add_scraper()
        if zookeeper:
            write_privately(self.zookeeper, f"{_with_password(zookeeper)}\n")

    def _write_certificates(self, authority: str, key: str, names: list[str]) -> None:
        """Write the authority's and the servers' certificates.

        Credentials get `authority` unconstrained, so that they accept masters that are added later.
        """
        write_privately(self.clients_authority, authority)
        write_privately(self.authority, certificates.reissue(authority, key, [*names, AGENTS_NAME]))
        write_privately(self.master_tls, certificates.issue(authority, key, names))
        write_privately(self.agent_tls, certificates.issue(authority, key, [AGENTS_NAME]))

    def _add_principal(self, name: str, path: Path) -> None:
        """Write a new credential to `path`, and add it to the masters' list."""
        credential = Credential(name, new_secret(), {"ca": self._authority_for_credentials()})
        write_privately(path, credential.as_json())
        self._append_credential(credential)

    def _authority_for_credentials(self) -> str:
        """Return the unconstrained authority. In a first-release directory, that is ca.pem."""
        if self.clients_authority.exists():
            return read_value(self.clients_authority) + "\n"
        if certificates.constraints_of(authority := read_value(self.authority)):
            raise ValueError(f"{self.clients_authority} is missing; --renew makes it again")
        return authority + "\n"

    def _add_scraper(self) -> bool:
        """Give Prometheus a secret that all servers know. Return whether they lacked it.

        If the files disagree, the masters' list has the one that counts.
        """
        agent, *_ = CredentialsFile(self.agent_credential).credentials
        known = CredentialsFile(self.credentials).credentials
        listed = next((c for c in known if c.principal == METRICS_PRINCIPAL), None)
        scraper = listed or Credential(METRICS_PRINCIPAL, new_secret())
        if not listed:
            self._append_credential(scraper)
        write_privately(self.metrics_secret, f"{scraper.secret}\n")
        if agent.metrics_secret == scraper.secret:
            return False
        agent.metrics_secret = scraper.secret
        write_privately(self.agent_credential, agent.as_json())
        return True

    def _append_credential(self, credential: Credential) -> None:
        """Add to the masters' list, which keeps its form and any comments."""
        listed = read_value(self.credentials)
        if listed.startswith(("{", "[")):
            known = [*CredentialsFile(self.credentials).credentials, credential]
            entries = [{"principal": c.principal, "secret": c.secret} for c in known]
            listed = json.dumps({"credentials": entries}, indent=2)
        else:
            listed = f"{listed}\n{credential.principal} {credential.secret}".lstrip()
        write_privately(self.credentials, f"{listed}\n")

    def _acls_with_operator(self, name: str) -> str:
        try:
            acls = json.loads(document.show(document.parse(read_value(self.master_acls))))
        except ValueError as error:
            raise ValueError(f"{self.master_acls}: {error}") from None
        policy.add_operator(acls, name)
        return _acls_text(acls)

    def _check_made(self) -> None:
        if not self.credentials.exists():
            raise ValueError(f"{self.root} holds no cluster yet; make one with `runrig init DIR`")

    @contextlib.contextmanager
    def _locked(self) -> Iterator[None]:
        descriptor = os.open(self.root, os.O_RDONLY)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX)
            yield
        finally:
            os.close(descriptor)


def _with_password(zookeeper: str) -> str:
    """Return the ZooKeeper address with credentials, which are new if it had none."""
    if parse_zookeeper(zookeeper).credentials:
        return zookeeper
    place = zookeeper.strip()[len(ZOOKEEPER_SCHEME) :]
    return f"{ZOOKEEPER_SCHEME}{_ZOOKEEPER_USER}:{new_secret()}@{place}"


def _acls_text(acls: policy.Document) -> str:
    """Return the ACLs as JSON, with a rule on each line."""

    def value(rules: object) -> str:
        if not isinstance(rules, list):
            return json.dumps(rules)
        return "[" + ",".join(f"\n    {json.dumps(rule)}" for rule in rules) + "\n  ]"

    return "{" + ",".join(f'\n  "{name}": {value(rules)}' for name, rules in acls.items()) + "\n}\n"
