"""The page's own files, which are bundled when the wheel is built."""

import functools
import gzip
import hashlib
from pathlib import Path

from runrig._internal.base.errors import ErrorCode, Refusal
from runrig._internal.net.http_server.messages import TEXT, HttpRequest, HttpResponse

BUNDLE = Path(__file__).with_name("bundle")
HTML = "text/html; charset=utf-8"
FILES = {
    "/": ("index.html", HTML),
    "/ui/app.js": ("app.js", "text/javascript; charset=utf-8"),
    "/ui/app.css": ("app.css", "text/css; charset=utf-8"),
    "/ui/icon.svg": ("icon.svg", "image/svg+xml"),
    "/ui/licences.txt": ("licences.txt", TEXT),
}
_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self';"
        " connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none';"
        " require-trusted-types-for 'script'"
    ),
    "Referrer-Policy": "no-referrer",
    "Cache-Control": "no-cache",
    "Vary": "Accept-Encoding",
}
_NOT_BUILT = b"""<!doctype html>
<html lang="en"><title>Runrig</title><main>
<h1>Runrig is running, but its web page was not built</h1>
<p>Building it needs Node.js 18 or later, with npm, and that was missing or failed when Runrig was
installed from source. Install Node.js and then Runrig again, or install a wheel, which has
the page.
<p>All else works: try <code>runrig status</code>.</main></html>
"""


def serve(path: str, request: HttpRequest) -> HttpResponse:
    """Answer with one of `FILES`, or say why the page was not built."""
    name, content_type = FILES[path]
    try:
        body, packed, tag = _load(name, (BUNDLE / name).stat().st_mtime_ns)
    except FileNotFoundError:
        if path != "/":
            raise Refusal(
                "The web page was not built; / says what is missing", ErrorCode.NOT_FOUND
            ) from None
        return HttpResponse(200, _NOT_BUILT, HTML, _HEADERS)
    headers = _HEADERS | {"ETag": tag}
    if request.headers.get(b"if-none-match") == tag.encode():
        return HttpResponse(304, headers=headers)
    if b"gzip" in request.headers.get(b"accept-encoding", b""):
        return HttpResponse(200, packed, content_type, headers | {"Content-Encoding": "gzip"})
    return HttpResponse(200, body, content_type, headers)


@functools.lru_cache(len(FILES))
def _load(name: str, _modified: int) -> tuple[bytes, bytes, str]:
    """Return a file's bytes, those compressed, and its ETag. The cache notices a rebuild."""
    body = (BUNDLE / name).read_bytes()
    return body, gzip.compress(body, 6), f'W/"{hashlib.sha256(body).hexdigest()[:20]}"'
