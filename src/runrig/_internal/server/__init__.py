"""What the shells of the master and the agent share.

Start with `config`, the flags that both have. `security` and `tls` add those of authentication,
and make the HTTP server's guard from them. `process` runs the event loop, and `api` has the
endpoints that both serve.
"""
