"""The HTTP/1.1 client: one implementation of the protocol, with a blocking and an asyncio front.

Start with `protocol`, which does no I/O. `blocking` drives it from a thread, and `asynchronous`
from the event loop. `net.leader_client` adds following the leader and retrying.

The parser is llhttp, through `httptools`, which the server needs anyway. Importing it takes 2 ms
and 0.5 MB. `http.client`, on which urllib3 and requests build, takes 22 ms and 6.5 MB. That is too
much for `runrig submit`, which takes 74 ms in all, and it has no asyncio form.
"""
