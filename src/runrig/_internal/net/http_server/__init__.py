"""The HTTP server of the master and the agent.

Start with `messages`, which is all that a handler needs. `server` parses requests and writes the
replies, `routes` finds a request's handler, and `guard` decides who sent it. `streams` paces long
replies, `limiter` bounds what all connections hold, and `tls_listener` accepts them.
"""
