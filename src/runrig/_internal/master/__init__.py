"""The master: a synchronous `core`, and the HTTP `api` and `server` around it."""
