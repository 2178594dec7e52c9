"""`runrig init`: the credentials, ACLs and certificates of a new cluster.

This module is the command line. `directory` writes the files, with what `certificates` and `policy`
make, and `instructions` says how to use them.
"""

import argparse
import getpass
import socket
from pathlib import Path

from runrig._internal.base.text_files import read_value
from runrig._internal.cli.arguments import ArgumentParser, CommandError, checked
from runrig._internal.cli.cluster.init import instructions
from runrig._internal.cli.cluster.init.directory import Directory, user_name
from runrig._internal.flags.parsers import PATH
from runrig._internal.net.address import MASTER_PORT, Address, parse_addresses, parse_zookeeper
from runrig._internal.server.addresses import is_loopback, of_first_interface, of_own_name


def main(arguments: list[str]) -> int:
    options = _parser().parse_args(arguments)
    directory = Directory(options.directory)
    try:
        if options.renew:
            _renew(directory, options)
        elif options.add_user:
            _add_user(directory, options)
        else:
            _create(directory, options)
    except OSError as error:
        raise CommandError(
            f"cannot use {error.filename or directory.root}: {error.strerror}"
        ) from None
    except ValueError as error:
        raise CommandError(str(error)) from None
    return 0


def _parser() -> ArgumentParser:
    parser = ArgumentParser(
        prog="runrig init",
        description="Make a cluster's credentials, ACLs and certificates, and say how to start it.",
        examples=(
            "/etc/runrig --master head.example.org",
            "/etc/runrig --master m1,m2,m3 --zk zk://z1,z2,z3/runrig",
            "/etc/runrig --add-user alice",
        ),
    )
    add = parser.add_argument
    add("directory", type=checked(PATH.parse), metavar="DIR", help="where the files go")
    add(
        "--master",
        type=checked(lambda text: parse_addresses(text, MASTER_PORT)),
        action="extend",
        metavar="HOST[:PORT],...",
        help="the masters, as others reach them (default: this machine's name)",
    )
    add(
        "--zk",
        metavar="URL",
        help="for several masters: zk://... or file://; gains a password if it has none",
    )
    add(
        "--work-dir",
        type=checked(PATH.parse),
        default=Path("/var/lib/runrig"),
        metavar="DIR",
        help="where the servers are to keep their state (default: /var/lib/runrig)",
    )
    change = parser.add_mutually_exclusive_group().add_argument
    change("--add-user", type=checked(user_name), metavar="NAME", help="let this Unix user in")
    change(
        "--renew",
        action="store_true",
        help="issue new certificates; --master changes the names",
    )
    add("--operator", action="store_true", help="with --add-user: let them manage the cluster")
    return parser


def _create(directory: Directory, options: argparse.Namespace) -> None:
    if options.operator:
        raise CommandError("--operator goes with --add-user NAME")
    masters, zookeeper = _masters(options), _zookeeper(options.zk)
    if len(masters) > 1 and not zookeeper:
        raise CommandError("several masters elect their leader in ZooKeeper; add --zk zk://...")
    addresses = {master: _address_of(master.host) for master in masters}
    operator = user_name(_login_name())
    directory.create(_names(addresses), operator, zookeeper)
    print(instructions.for_cluster(directory, addresses, options.work_dir, operator))


def _add_user(directory: Directory, options: argparse.Namespace) -> None:
    if options.master or options.zk:
        raise CommandError("--add-user changes an existing cluster, and takes no --master or --zk")
    directory.add_user(options.add_user, operator=options.operator)
    print(instructions.for_user(directory, options.add_user, operator=options.operator))


def _renew(directory: Directory, options: argparse.Namespace) -> None:
    if options.zk or options.operator:
        raise CommandError("--renew takes only --master, with every master that there is to be")
    addresses = {master: _address_of(master.host) for master in options.master or ()}
    renewal = directory.renew(_names(addresses) if addresses else None)
    print(instructions.after_renewal(directory, renewal))


def _masters(options: argparse.Namespace) -> list[Address]:
    return list(dict.fromkeys(options.master or parse_addresses(socket.gethostname(), MASTER_PORT)))


def _zookeeper(given: str | None) -> str | None:
    """Return the checked address that --zk gives, or that the file which it names holds."""
    if given is None:
        return None
    url = read_value(Path(given.removeprefix("file://"))) if given.startswith("file://") else given
    try:
        parse_zookeeper(url)
    except ValueError as error:
        raise CommandError(f"--zk: {error}") from None
    return url.strip()


def _address_of(host: str) -> str:
    """Return the IPv4 address at which a master on `host` will be reached.

    Debian puts a machine's own name on loopback, while its master advertises an interface.
    """
    try:
        ip = socket.gethostbyname(host)
    except OSError:
        raise CommandError(f"{host} has no IPv4 address; give a --master that has") from None
    if not is_loopback(ip) or ip == host or "localhost" in host.split("."):
        return ip
    return of_own_name() or of_first_interface() or ip


def _names(addresses: dict[Address, str]) -> list[str]:
    """Return the names and addresses that the masters' certificate must cover.

    A client that asks ZooKeeper is given the leader's address, not its name.
    """
    names = [*(master.host for master in addresses), *addresses.values(), "localhost", "127.0.0.1"]
    return list(dict.fromkeys(names))


def _login_name() -> str:
    try:
        return getpass.getuser()
    except (KeyError, OSError):
        raise CommandError("this user has no name; set USER to the first operator's") from None
