"""The files of `runrig init`. Each subdirectory goes to another kind of machine or person."""

import contextlib
import fcntl
import json
import os
import re
import tempfile
from collections.abc import Iterator
from pathlib import Path

from runrig._acls import QUEUE_PRINCIPAL, document
from runrig._cli.init import certificates, policy
from runrig._flags.parsers import read_value
from runrig._login import Credential
from runrig._server.credentials import CredentialsFile, new_secret, write_privately

# No master has this name, so the key that every agent holds cannot pose as one.
_AGENTS_NAME = "agent.runrig.invalid"


def user_name(text: str) -> str:
    if not re.fullmatch(r"[A-Za-z0-9_][A-Za-z0-9_.@-]{0,63}", text):
        raise ValueError(f"{text!r} is not a Unix user's name")
    if text in (QUEUE_PRINCIPAL, policy.AGENT_PRINCIPAL):
        raise ValueError(f"{text} is a name that Runrig uses itself")
    return text


class Directory:
    """Its methods raise ValueError or OSError."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self.authority, self.authority_key = root / "ca.pem", root / "ca.key"
        self.master, self.agent, self.users = root / "master", root / "agent", root / "users"
        self.credentials, self.zookeeper = self.master / "credentials", self.master / "zk"
        self.master_acls, self.agent_acls = self.master / "acls.json", self.agent / "acls.json"
        self.master_tls, self.agent_tls = self.master / "tls.pem", self.agent / "tls.pem"
        self.agent_credential = self.agent / "credential"

    def user_file(self, name: str) -> Path:
        return self.users / f"{name}.credential"

    def create(self, names: list[str], operator: str, zookeeper: str | None) -> None:
        """All is made aside first, so that a failure leaves nothing half made."""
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
        """With `operator`, an existing user is promoted."""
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
                self._admit(name, self.user_file(name))
            if acls:
                write_privately(self.master_acls, acls)

    def renew(self, names: list[str]) -> None:
        self._check_made()
        authority, key = read_value(self.authority), read_value(self.authority_key)
        write_privately(self.master_tls, certificates.issue(authority, key, names))
        write_privately(self.agent_tls, certificates.issue(authority, key, [_AGENTS_NAME]))

    def _fill(self, names: list[str], operator: str, zookeeper: str | None) -> None:
        for directory in (self.master, self.agent, self.users):
            directory.mkdir(0o700)
        authority, key = certificates.new_authority()
        write_privately(self.authority, authority)
        self.authority.chmod(0o644)
        write_privately(self.authority_key, key)
        write_privately(self.credentials, "")
        self.renew(names)
        write_privately(self.master_acls, _acls_text(policy.for_masters(operator)))
        write_privately(self.agent_acls, _acls_text(policy.for_agents()))
        self._admit(policy.AGENT_PRINCIPAL, self.agent_credential)
        self._admit(operator, self.user_file(operator))
        if zookeeper:
            write_privately(self.zookeeper, f"{zookeeper}\n")

    def _admit(self, name: str, path: Path) -> None:
        """The list keeps the form, and any comments, that it was given."""
        credential = Credential(name, new_secret(), {"ca": read_value(self.authority) + "\n"})
        listed = read_value(self.credentials)
        if listed.startswith(("{", "[")):
            known = [*CredentialsFile(self.credentials).credentials, credential]
            entries = [{"principal": c.principal, "secret": c.secret} for c in known]
            listed = json.dumps({"credentials": entries}, indent=2)
        else:
            listed = f"{listed}\n{name} {credential.secret}".lstrip()
        write_privately(path, credential.as_json())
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


def _acls_text(acls: policy.Document) -> str:
    """A rule on each line."""

    def value(rules: object) -> str:
        if not isinstance(rules, list):
            return json.dumps(rules)
        return "[" + ",".join(f"\n    {json.dumps(rule)}" for rule in rules) + "\n  ]"

    return "{" + ",".join(f'\n  "{name}": {value(rules)}' for name, rules in acls.items()) + "\n}\n"
