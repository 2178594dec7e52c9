"""Serving the callers who reach this agent through its master's port."""

from collections.abc import Callable

from runrig._internal.net.http_server.routes import Router
from runrig._internal.net.http_server.server import HttpServer
from runrig._internal.net.link import messages
from runrig._internal.net.link.channels import Channels


class TunnelEnd(Channels):
    """The agent's end of the channels in its link. Each is served as an HTTP connection."""

    def __init__(self, send: Callable[[messages.ChannelTraffic], None], router: Router) -> None:
        super().__init__(send)
        self._router = router

    def handle(self, message: messages.OpenChannel | messages.ChannelTraffic) -> None:
        if isinstance(message, messages.OpenChannel):
            server, caller = HttpServer(), (message.principal, message.is_operator)
            server.handler = lambda request: self._router.forwarded(request, *caller)
            self.attach(message.number, server.new_connection())
        else:
            self.receive(message)
