"""A loopback proxy that treats connections as badly as middleboxes do."""

import contextlib
import socket
import threading
import time

from tests.support.transport import HOST


class Link:
    """One client's connection through the proxy."""

    def __init__(self, client, server):
        self.client, self.server = client, server
        self.silent = self.loses_answer = False
        self.last_traffic = time.monotonic()

    def cut(self):
        for end in (self.client, self.server):
            with contextlib.suppress(OSError):
                end.shutdown(socket.SHUT_RDWR)


class Proxy:
    """Forwards to a port on loopback.

    With `split`, answers are passed on byte by byte. With `idle_seconds`, a connection that
    carries nothing for so long is cut. `sent` holds all that clients have sent.
    """

    def __init__(self, port, *, split=False, idle_seconds=None):
        self._target, self._split, self._idle_seconds = port, split, idle_seconds
        self._listener = socket.create_server((HOST, 0))
        self.port = self._listener.getsockname()[1]
        self.address = f"{HOST}:{self.port}"
        self.links, self.sent = [], bytearray()
        self._refusing, self._fatal_request = False, None
        self._closed = threading.Event()
        self._threads = []
        self._spawn(self._accept)
        if idle_seconds:
            self._spawn(self._cut_idle)

    def go_silent(self):
        """Present connections pass nothing more, not even their end. New ones work."""
        for link in list(self.links):
            link.silent = True

    def cut(self):
        """End the present connections, on both sides."""
        for link in list(self.links):
            link.cut()

    @contextlib.contextmanager
    def outage(self):
        """End the present connections, and every new one until the block is left."""
        self._refusing = True
        self.cut()
        try:
            yield
        finally:
            self._refusing = False

    def lose_answer_to(self, text):
        """Deliver the next request that contains `text`, and hang up in place of its answer."""
        self._fatal_request = text

    def close(self):
        self._closed.set()
        self._listener.shutdown(socket.SHUT_RDWR)
        self._threads[0].join()
        self.cut()
        for thread in self._threads:
            thread.join()
        self._listener.close()
        for link in self.links:
            link.client.close()
            link.server.close()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()

    def _spawn(self, target, *args):
        thread = threading.Thread(target=target, args=args, daemon=True)
        self._threads.append(thread)
        thread.start()

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                self._connect(self._listener.accept()[0])

    def _connect(self, client):
        try:
            server = socket.create_connection((HOST, self._target))
        except OSError:
            client.close()
            return
        for end in (client, server):
            end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        link = Link(client, server)
        self.links.append(link)
        if self._refusing:
            link.cut()
            return
        self._spawn(self._pump, link, client, self._pass_request)
        self._spawn(self._pump, link, server, self._pass_answer)

    def _pump(self, link, source, deliver):
        with contextlib.suppress(OSError):
            while data := source.recv(65536):
                link.last_traffic = time.monotonic()
                if not link.silent:
                    deliver(link, data)
        if not link.silent:
            link.cut()

    def _pass_request(self, link, data):
        self.sent += data
        if self._fatal_request is not None and self._fatal_request in data:
            self._fatal_request, link.loses_answer = None, True
        link.server.sendall(data)

    def _pass_answer(self, link, data):
        if link.loses_answer:  # Any sooner, and what the client does next could overtake it.
            link.silent = True
            link.client.shutdown(socket.SHUT_RDWR)
            return
        if not self._split:
            link.client.sendall(data)
            return
        for byte in data:
            link.client.sendall(bytes([byte]))
            time.sleep(0)  # Lets a reader in this process take the byte before the next.

    def _cut_idle(self):
        while not self._closed.wait(self._idle_seconds / 10):
            for link in list(self.links):
                if time.monotonic() - link.last_traffic > self._idle_seconds:
                    link.cut()
