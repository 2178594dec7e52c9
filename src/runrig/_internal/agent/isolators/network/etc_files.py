"""A container's /etc/hosts, /etc/hostname and /etc/resolv.conf."""

import contextlib
from collections.abc import Iterable

from runrig._internal.base.text_files import read_user_text

Resolver = dict[str, list[str]]  # The words of resolv.conf, by keyword.
FILES = ("hosts", "hostname", "resolv.conf")


def hosts(entries: Iterable[tuple[str, str]], with_host_entries: bool) -> str:
    """Return the text of /etc/hosts with these addresses and names added."""
    usual = _read("/etc/hosts") if with_host_entries else ""
    usual = usual or "127.0.0.1 localhost\n::1 localhost ip6-localhost ip6-loopback"
    return "".join([f"{usual.rstrip()}\n", *(f"{address} {name}\n" for address, name in entries)])


def machines_resolver(own_network: bool) -> Resolver:
    """Return the machine's resolv.conf. With `own_network`, servers on loopback are left out.

    They would be out of reach from there, so those behind systemd-resolved are used instead.
    """
    found = _parse(_read("/etc/resolv.conf"))
    if own_network:
        for resolver in (found, _parse(_read("/run/systemd/resolve/resolv.conf"))):
            servers = resolver.get("nameserver", [])
            if reachable := [one for one in servers if not one.startswith(("127.", "::1"))]:
                return resolver | {"nameserver": reachable}
        return found | {"nameserver": []}
    return found


def resolver_of(dns: dict[str, list[str] | str | None]) -> Resolver:
    """Convert the form that CNI and `--default_container_dns` have."""
    return {
        keyword.replace("nameservers", "nameserver"): [words] if isinstance(words, str) else words
        for keyword, words in dns.items()
        if words
    }


def resolv_conf(resolver: Resolver) -> str:
    lines = [f"nameserver {address}" for address in resolver.get("nameserver", ())]
    lines += [" ".join([key, *words]) for key, words in resolver.items() if key != "nameserver"]
    return "".join(f"{line}\n" for line in lines)


def _parse(text: str) -> Resolver:
    resolver: Resolver = {}
    for keyword, *words in filter(None, map(str.split, text.splitlines())):
        if keyword.isalpha():
            resolver.setdefault(keyword, []).extend(words)
    return resolver


def _read(path: str) -> str:
    with contextlib.suppress(OSError):
        return read_user_text(path, errors="replace")
    return ""
