"""Authentication: who sent a request, and whether its route lets them in.

Each route has an `Access`, and the flags say which of those demand credentials. Where none are
demanded, a server on loopback asks the kernel which user is calling. Requests that a foreign web
page makes its reader's browser send are refused by their Origin and Host. The result is a `Caller`;
what they may do is for the ACLs to say.
"""

import dataclasses
import enum
import functools
import hmac
import ipaddress
import ssl
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from runrig._internal.auth import local_users, task_variables, tokens
from runrig._internal.auth.acls import NOBODY, Acls, Caller
from runrig._internal.auth.credentials import CredentialsFile
from runrig._internal.auth.login import Credential
from runrig._internal.base.errors import ErrorCode, Refusal
from runrig._internal.net.http_server.messages import HttpRequest

_REFRESH_SECONDS = 1.0


class Access(enum.Enum):
    """Which flag makes a route demand credentials. Its handler still has to apply the ACLs."""

    PUBLIC = "none: it shows nothing of the cluster, and changes nothing"
    READ = "authenticate_http_readonly"
    WRITE = "authenticate_http_readwrite"
    USER = "any that authenticates people or frameworks: it serves each user their own"
    FRAMEWORK = "authenticate_http_frameworks"
    AGENT = "authenticate_agents"
    EXECUTOR = "authenticate_http_executors"
    MASTER = "none: it always demands the secret that masters share through ZooKeeper"


_PUBLIC, _AGENT, _EXECUTOR = Access.PUBLIC, Access.AGENT, Access.EXECUTOR  # Quicker to look up.
_MASTER = Access.MASTER
_NOT_FOR_TASKS = (Access.FRAMEWORK, Access.AGENT)  # Either would outlast the task.
_TASK_SEPARATOR = task_variables.SEPARATOR.encode()


class CallingTask(NamedTuple):
    """The attempt of a job's task whose token a request shows."""

    id: str
    owner: str
    is_confirmed: bool  # Otherwise this master is new, and has yet to hear from its agent.


class Unauthenticated(Refusal):
    """The refusal of a request without valid credentials. `headers` holds the challenge."""

    def __init__(self, headers: dict[bytes, bytes]) -> None:
        if _task_token(headers):
            super().__init__(
                f"The task's token ({task_variables.TOKEN}) does not count here: the task has"
                " ended, or is of another cluster",
                ErrorCode.UNAUTHENTICATED,
            )
        elif b"authorization" in headers:
            super().__init__(
                "The principal or its secret is wrong, or the token has expired",
                ErrorCode.UNAUTHENTICATED,
            )
        else:
            super().__init__(
                "This needs credentials: send HTTP basic authentication."
                " Runrig's commands read them from the file that RUNRIG_CREDENTIAL names, or have"
                " them from a `runrig login` to this address",
                ErrorCode.UNAUTHENTICATED,
            )
        # Basic would make a browser cover the page's own form with a prompt.
        scheme = "Bearer" if b"x-requested-with" in headers else "Basic"
        self.headers = {"WWW-Authenticate": f'{scheme} realm="runrig"'}


@dataclass(eq=False, kw_only=True)
class Guard:
    """Turns a request into a `Caller`, or refuses it.

    With no arguments, it lets in whoever is not a foreign web page.
    """

    acls: Acls = field(default_factory=Acls)
    demanded: Sequence[Access] = ()
    credentials: CredentialsFile | None = None
    local_token: Credential | None = None  # Its owner runs the server, so no ACL binds them.
    scraper: Credential | None = None  # An agent's; a master has it among its `credentials`.
    executor_key: bytes | None = field(default=None, repr=False)
    hosts: frozenset[str] = frozenset({"localhost"})
    disabled_paths: frozenset[str] = frozenset()
    tls: ssl.SSLContext | None = None
    allow_plain: bool = False
    own_clients_tls: dict[str, str] = field(default_factory=dict)
    open_to_unauthenticated: bool = True  # Whether they may send large bodies.
    # Where no credentials are demanded, any other user is confined to their own. None trusts all.
    trusted_uids: frozenset[int] | None = None
    masters_secret: str | None = field(default=None, repr=False)  # While in an election.
    find_task: Callable[[bytes], CallingTask | None] | None = None  # By its token, while leading.

    def __post_init__(self) -> None:
        self._anonymous = self.acls.caller(None)
        self._refresh_at = time.monotonic() + _REFRESH_SECONDS
        self._index()

    def admit(self, request: HttpRequest, access: Access) -> Caller:
        """Return who sent a request to a route with this access. Raises Refusal."""
        headers = request.headers
        if b"origin" in headers or b"sec-fetch-site" in headers:
            check_origin(headers, linkable=access is _PUBLIC)
        if access is _MASTER:
            return self._admit_master(headers)
        if self.find_task and access is not _PUBLIC and _task_token(headers):
            return self._admit_task(headers, access)
        if access in self.demanded:
            caller = self.identify(headers)
            if caller is None or (access is _EXECUTOR and caller.container is None):
                raise Unauthenticated(headers)
            return caller
        caller = self.identify(headers)
        # No page can make a link.
        if not caller and (host := headers.get(b"host")) and access is not _AGENT:
            check_host(host, self.hosts)
        if access is _PUBLIC:
            return NOBODY
        if self.trusted_uids is None or request.uid in self.trusted_uids:
            return self._anonymous
        return self._admit_local(request.uid, access, caller.container if caller else None)

    def forwarded(self, principal: str | None, is_operator: bool, access: Access) -> Caller:
        """Return the caller of a request that the master has authenticated and passed on."""
        if access in (Access.FRAMEWORK, Access.AGENT, Access.EXECUTOR, Access.MASTER):
            raise Refusal("This endpoint is not served through the master", ErrorCode.FORBIDDEN)
        if principal is None and access in self.demanded:
            raise Refusal(
                "This agent demands credentials, and its master checks none", ErrorCode.FORBIDDEN
            )
        return dataclasses.replace(
            self._caller(principal), is_operator=is_operator, own_only=not is_operator
        )

    def principals(self) -> set[str]:
        """Return all who have credentials now."""
        if not self.credentials:
            return set()
        if self.credentials.refresh():
            self._index()
        return {credential.principal for credential in self.credentials.credentials}

    def identify(self, headers: dict[bytes, bytes]) -> Caller | None:
        """Return whom the Authorization header proves the sender to be, if anyone."""
        if (header := headers.get(b"authorization")) is None:
            return None
        if (caller := self._by_header.get(header)) and time.monotonic() < self._refresh_at:
            return caller
        self._refresh()
        match header.split():
            case [scheme, token] if scheme.lower() == b"basic":
                return self._by_header.get(b"Basic " + token)
            case [scheme, token] if scheme.lower() == b"bearer":
                return self._by_header.get(b"Basic " + token) or self._bearer(token)
        return None

    def session_token(self, request: HttpRequest) -> str | None:
        """Return a browser's session token for the request's sender.

        None unless they showed the secret itself, so that a session cannot prolong itself.
        """
        token = request.headers.get(b"authorization", b"").strip().rpartition(b" ")[2]
        for credential in self._by_principal.get(request.caller.principal or "", ()):
            if self._by_header.get(b"Basic " + token) and credential.token.encode() == token:
                return tokens.session(credential)
        return None

    def _admit_local(self, uid: int | None, access: Access, container: str | None) -> Caller:
        """Return the caller for a Unix user who showed no credentials."""
        caller = self.acls.local_user(None if uid is None else local_users.name_of(uid))
        if container and (uid is not None or access is _EXECUTOR):
            return dataclasses.replace(caller, container=container)
        if uid is None and access is not Access.READ:
            raise Refusal(
                "The kernel cannot tell which user this caller is, as it is in another namespace"
                " or has hung up; give the server credentials, or --insecure",
                ErrorCode.FORBIDDEN,
            )
        return caller

    def _admit_task(self, headers: dict[bytes, bytes], access: Access) -> Caller:
        """Return the caller for a task's token. It confines them even on an open route."""
        is_demanded = access in self.demanded
        if (task := self._task(_task_token(headers) or b"")) is None:
            raise Unauthenticated(headers)
        if is_demanded and not self._has_credentials(task.owner):  # After a 401, agents try again.
            raise Refusal(
                f"The token of task {task.id} does not count, since its owner {task.owner!r} has"
                " no credential",
                ErrorCode.FORBIDDEN,
            )
        if not task.is_confirmed:
            raise Refusal(
                f"The master is waiting for the agent of task {task.id}; try again",
                ErrorCode.UNAVAILABLE,
            )
        caller = self._task_caller(task, is_authenticated=is_demanded)
        if access in _NOT_FOR_TASKS:
            raise caller.lacking_trust("run a framework or an agent")
        return caller

    def _task(self, token: bytes) -> CallingTask | None:
        return self.find_task(token) if self.find_task else None

    def _task_caller(self, task: CallingTask, *, is_authenticated: bool) -> Caller:
        owner = self._caller(task.owner) if is_authenticated else self.acls.local_user(task.owner)
        return dataclasses.replace(owner, is_operator=False, own_only=True, task=task.id)

    def _has_credentials(self, principal: str) -> bool:
        if time.monotonic() >= self._refresh_at:
            self._refresh()
        return principal in self._by_principal

    def _refresh(self) -> None:
        self._refresh_at = time.monotonic() + _REFRESH_SECONDS
        if self.credentials and self.credentials.refresh():
            self._index()

    def _admit_master(self, headers: dict[bytes, bytes]) -> Caller:
        shown, secret = headers.get(b"authorization", b""), self.masters_secret
        if secret and hmac.compare_digest(shown, f"Bearer {secret}".encode()):
            return self._anonymous
        if self.identify(headers):
            raise Refusal("This endpoint is only for the other masters", ErrorCode.FORBIDDEN)
        raise Unauthenticated(headers)

    def _bearer(self, token: bytes) -> Caller | None:
        """Return the task, the executor or the session's owner that a token stands for."""
        if task := self._task(token):
            return self._task_caller(task, is_authenticated=True)
        if self.executor_key and (
            container := tokens.executors_container(self.executor_key, token)
        ):
            return dataclasses.replace(NOBODY, container=container)
        owner = tokens.session_owner(token, lambda name: self._by_principal.get(name, ()))
        return None if owner is None else self._caller(owner)

    def _caller(self, principal: str | None) -> Caller:
        if self.local_token and principal == self.local_token.principal:
            return Caller(principal, Acls(), is_operator=True)
        return self.acls.caller(principal)

    def _index(self) -> None:
        """Index the known credentials by their Authorization header and by principal.

        Python's hashes of bytes are salted, so the time of a look-up gives no secret away.
        """
        known: Iterable[Credential] = [
            *(self.credentials.credentials if self.credentials else ()),
            *([self.local_token] if self.local_token else ()),
            *([self.scraper] if self.scraper else ()),
        ]
        self._by_header = {f"Basic {c.token}".encode(): self._caller(c.principal) for c in known}
        self._by_principal: dict[str, list[Credential]] = {}
        for credential in known:
            self._by_principal.setdefault(credential.principal, []).append(credential)


def _task_token(headers: dict[bytes, bytes]) -> bytes | None:
    """Return the request's token, if it has the form of a task's. No other has the separator."""
    header = headers.get(b"authorization", b"")
    return header.split()[-1] if _TASK_SEPARATOR in header else None


def check_host(host: bytes, allowed: frozenset[str]) -> None:
    """Refuse a Host header that is neither an IP address nor one of this server's names.

    A page can point its own name at this machine, but cannot change the Host that it sends.
    """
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
    """Refuse a request that a web page of another origin caused.

    Another port of the same machine is foreign too. A link may lead to what is `linkable`.
    """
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
