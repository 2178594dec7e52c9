"""Plumbing that knows nothing of clusters. Each piece exists once, here.

Start with `errors` and `logs`, which nearly everything uses. Only `alarm` and `cancellation` need
asyncio, so cores may import the rest. `backoff`, `framing`, `mounts` and `text_files` are light
enough for the supervisor.
"""
