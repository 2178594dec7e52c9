"""The endpoint at which an agent's connection becomes a link, which `Runtime` then carries."""

from runrig._internal.base.errors import ErrorCode, Refusal
from runrig._internal.master.runtime import Runtime
from runrig._internal.net.http_server.messages import HttpRequest, Reply, Upgrade
from runrig._internal.net.link import connection


class AgentLinkApi:
    """The handler of `connection.PATH`. The epoch tells an agent which leader is the latest."""

    def __init__(self, runtime: Runtime, epoch: connection.Epoch | None) -> None:
        self._runtime = runtime
        self._headers = {connection.EPOCH_HEADER: str(epoch)} if epoch else {}

    def __call__(self, request: HttpRequest) -> Reply:
        link = self._runtime.open_link(request.caller)  # One without the right learns nothing more.
        if request.headers.get(b"upgrade") != connection.PROTOCOL.encode():
            self._runtime.enter().link_closed(link)
            text = f"This master's agents must speak {connection.PROTOCOL}"
            raise Refusal(text, ErrorCode.WRONG_PROTOCOL)
        return Upgrade(connection.PROTOCOL, self._runtime.new_link(link), self._headers)
