"""Sandboxes and persistent volumes, as directories on the agent's disk.

Start at `sandboxes` or `volumes`. Nothing here runs by itself: `isolators.disk` and
`isolators.job_output` decide when a sandbox is measured or removed.
"""
