"""A reverse proxy that serves a master under a path, and nothing else."""

import contextlib
import http.client
import http.server
import threading

from tests.support.transport import HOST

PREFIX = "/teams/cluster"


@contextlib.contextmanager
def prefix_proxy(master_port):
    """Yields its port."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def forward(self):
            if not self.path.startswith(f"{PREFIX}/"):
                self.send_error(404)
                return
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            with contextlib.closing(http.client.HTTPConnection(HOST, master_port)) as master:
                master.request(self.command, self.path.removeprefix(PREFIX), body, self.headers)
                answer = master.getresponse()
                self.send_response_only(answer.status)
                for name, value in answer.getheaders():
                    if name.lower() != "transfer-encoding":
                        self.send_header(name, value)
                with contextlib.suppress(ConnectionError):
                    self.end_headers()
                    self.wfile.write(answer.read())

        do_GET = do_POST = forward

    with http.server.ThreadingHTTPServer((HOST, 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        yield server.server_port
        server.shutdown()
