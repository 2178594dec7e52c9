"""A web server on loopback, for the fetcher to download from."""

import contextlib
import functools
import http.server
import ssl
import subprocess
import threading

from tests.support.transport import HOST


@contextlib.contextmanager
def serving(directory, tls=None):
    """`hits` lists the paths asked for. `routes` maps a path to a function of the handler."""

    class Handler(http.server.SimpleHTTPRequestHandler):
        def do_GET(self):
            server.hits.append(self.path)
            with contextlib.suppress(ConnectionError):
                server.routes.get(self.path, http.server.SimpleHTTPRequestHandler.do_GET)(self)

        def log_message(self, *_):
            pass

    handler = functools.partial(Handler, directory=directory)
    with http.server.ThreadingHTTPServer((HOST, 0), handler) as server:
        if tls:
            server.socket = tls.wrap_socket(server.socket, server_side=True)
        server.url = f"{'https' if tls else 'http'}://{HOST}:{server.server_port}"
        server.hits, server.routes = [], {}
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()


def redirect_to(location):
    def answer(handler):
        handler.send_response(302)
        handler.send_header("Location", location)
        handler.end_headers()

    return answer


def self_signed(directory):
    """A server's TLS context for loopback, and its certificate in PEM."""
    key, certificate = directory / "key.pem", directory / "certificate.pem"
    request = "openssl req -x509 -nodes -newkey ec -pkeyopt ec_paramgen_curve:P-256 -subj /CN=test"
    files = ["-addext", f"subjectAltName=IP:{HOST}", "-keyout", key, "-out", certificate]
    subprocess.run([*request.split(), *files], check=True, capture_output=True)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(certificate, key)
    return context, certificate.read_text()
