"""`runrig login`: check a credential with its master, and keep both in the user's config.toml."""

import argparse
import contextlib
import os
import tempfile
from pathlib import Path

import tomlkit
from tomlkit.exceptions import TOMLKitError

from runrig._internal.auth import login
from runrig._internal.base import syncing
from runrig._internal.cli.arguments import ArgumentParser, CommandError
from runrig._internal.cli.connection import add_master_option, client_errors, master_of, open_client
from runrig._internal.cli.output import add_json_option, print_json, say, warn
from runrig._internal.jobs.client.queue import Document, document
from runrig._internal.jobs.client.transport import Transport
from runrig._internal.net.address import shown
from runrig._internal.net.discovery import user_config
from runrig._internal.net.discovery.masters import Masters, default_master


def main(arguments: list[str]) -> int:
    options = _parser().parse_args(arguments)
    path, master = user_config.config_path(), master_of(options)
    if master is None and options.credential is None:
        raise CommandError("give your credential's file, and --master")
    with client_errors():
        master = default_master() if master is None else master.strip()
        credential = None if options.credential is None else _read(options.credential)
        text = _edited(path, master, credential)
        caller = _sign_in(master, credential)
    try:
        _replace(Path(path).resolve(), text)
    except OSError as error:
        raise CommandError(f"cannot write {path}: {error.strerror}") from None
    _warn_of_variables(master)
    if options.json:
        who = {"principal": caller["principal"], "operator": caller["operator"]}
        print_json({"master": shown(master), **who, "config": path})
    elif principal := caller["principal"]:
        rank = ", an operator" if caller["operator"] else ""
        say(f"logged in to {shown(master)} as {principal}{rank}; saved in {path}")
    else:
        say(f"{shown(master)} asks for no credential; saved in {path}")
    return 0


def _parser() -> argparse.ArgumentParser:
    parser = ArgumentParser(
        prog="runrig login",
        description="Check a credential with its master, and save both in"
        " ~/.config/runrig/config.toml, where every command and client finds them.",
        examples=["ann.credential --master head:5050", "--master 127.0.0.1:5051"],
    )
    parser.add_argument(
        "credential",
        metavar="CREDENTIAL_FILE",
        nargs="?",
        help="as `runrig init` made it; it is copied, so it may then be deleted",
    )
    add_master_option(parser)
    add_json_option(parser)
    return parser


def _read(path: str) -> login.Credential:
    """Return the credential in a form that needs no variable and no working directory."""
    try:
        credential = login.read_credential(path, "CREDENTIAL_FILE")
        if not credential.tls and (authority := login.named_authority()):
            credential.tls["ca"] = authority
    except ValueError as error:
        raise CommandError(str(error)) from None
    for field in credential.tls.keys() & {"client_certificate", "client_key"}:
        credential.tls[field] = os.path.abspath(credential.tls[field])
    return credential


def _sign_in(master: str, credential: login.Credential | None) -> Document:
    """Return whom the master takes this credential for. No variable or saved one may stand in."""

    def find_login(host: str, port: int) -> login.Login:
        return login.showing(credential or login.local_token(host, port))

    def connect(text: str | None) -> Transport:
        return Transport(Masters(text, find_login))

    with contextlib.closing(open_client(connect, master)) as transport:
        caller: Document = document(transport.request("/sign-in", b""))
        return caller


def _edited(path: str, master: str, credential: login.Credential | None) -> str:
    """Return the file's text with this master and credential, and all else as it was."""
    try:
        config = tomlkit.parse(user_config.read_text(path))
    except TOMLKitError as error:
        raise CommandError(f"{path} is not valid TOML: {error}") from None
    config["master"] = master
    if credential:
        fields = {"principal": credential.principal, "secret": credential.secret, **credential.tls}
        if not isinstance(config.get("credential", {}), dict):
            del config["credential"]
        config["credential"] = fields
    else:
        config.pop("credential", None)  # It is another master's.
    return tomlkit.dumps(config)


def _replace(path: Path, text: str) -> None:
    """Replace a file in one step, with one that only its owner can read."""
    path.parent.mkdir(0o700, parents=True, exist_ok=True)
    descriptor, temporary = tempfile.mkstemp(dir=path.parent, prefix=f".{path.name}.")
    try:
        with open(descriptor, "w", encoding="utf-8") as file:
            file.write(text)
        syncing.sync(Path(temporary))
        os.replace(temporary, path)
    finally:
        Path(temporary).unlink(missing_ok=True)
    syncing.sync(path.parent)


def _warn_of_variables(master: str) -> None:
    """Warn of each variable that keeps some commands from using the file."""
    if os.environ.get("RUNRIG_MASTER", "") not in ("", master):
        warn("RUNRIG_MASTER comes before the file, and names another master; unset it")
    if os.environ.get("RUNRIG_CREDENTIAL"):
        warn("RUNRIG_CREDENTIAL comes before the file; unset it")
    usual = os.path.expanduser("~/.config/runrig/config.toml")
    if os.path.realpath(user_config.config_path()) != os.path.realpath(usual):
        warn("the file is under XDG_CONFIG_HOME, so a crontab must set that too")
