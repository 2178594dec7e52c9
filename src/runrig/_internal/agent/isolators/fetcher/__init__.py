"""Brings a command's URIs, and a job's upload, into its sandbox.

Start at `isolator`. It runs a `worker` for each URI, as the task's user, which downloads by
`sources` and unpacks by `archives`. Only the `cache` and `uploads` run as the agent.
"""
