"""Replication of the files that are too large for the store: the uploads and the job history.

Each master keeps its own copy in its work directory (`replica`), and long-polls every other master
for what it lacks (`replicator`, over the protocol in `peer`). The leader makes the queue wait until
the standbys have a change, and fetches what it lacks itself (`leader`). One record in the store
says what a complete copy holds (`record`). `backups` puts all of it in one file, with the store.
Start with `replicator`.
"""
