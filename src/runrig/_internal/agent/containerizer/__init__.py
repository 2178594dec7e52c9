"""Starts and ends containers, through the isolators and the supervisor.

Start with `containerizer`. `launches` has the one record of a container, `supervisor_client` the
connection to the supervisor, and `protocol_v1` the translation for a supervisor of the first
release.
"""
