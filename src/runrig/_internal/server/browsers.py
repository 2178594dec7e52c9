"""Keeping out the requests that a web page from elsewhere makes its reader's browser send."""

import functools
import ipaddress

from runrig._internal.base.errors import ErrorCode, Refusal


def check_host(host: bytes, allowed: frozenset[str]) -> None:
    """A page can point its own name at this machine, but cannot change the Host that it sends."""
    if len(host) > 300 or not _is_ours(host, allowed):
        raise Refusal(
            f"The Host {host[:100].decode('latin-1')!r} is not a name of this server;"
            " use its address, or add the name to --allowed_hosts",
            ErrorCode.FORBIDDEN,
        )


@functools.lru_cache(256)
def _is_ours(host: bytes, allowed: frozenset[str]) -> bool:
    text = host.decode("latin-1").strip().lower()
    name = text[1:].partition("]")[0] if text.startswith("[") else text.partition(":")[0]
    if name.removesuffix(".") in allowed:
        return True
    try:
        ipaddress.ip_address(name)
    except ValueError:
        return False
    return True


def check_origin(headers: dict[bytes, bytes], *, linkable: bool) -> None:
    """Another port of the same machine is foreign too. A link may lead to what is `linkable`."""
    site, origin = headers.get(b"sec-fetch-site"), headers.get(b"origin")
    if site == b"same-origin":  # Only the browser can say so, and it knows about any proxy.
        return
    if origin is None:
        foreign = site not in (None, b"none") and not linkable
    else:
        # A foreign page cannot add a header without our consent, so this one is a proxy's.
        ours = (headers.get(b"host"), headers.get(b"x-forwarded-host", b"").partition(b",")[0])
        scheme, _, authority = origin.strip().lower().partition(b"://")
        usual_port = b":443" if scheme == b"https" else b":80"
        hosts = [host.strip().lower().removesuffix(usual_port) for host in ours if host]
        foreign = authority not in hosts or site in (b"cross-site", b"same-site")
    if foreign:
        raise Refusal("A request from a web page of another Origin is refused", ErrorCode.FORBIDDEN)
