"""Durable records: a map from keys to bytes, changed in atomic commits.

Start with `interface`, which is all that a core may import. `sqlite` implements it for one
machine, and `zookeeper` for several masters. `committer` writes to either from the event loop, and
`archive` is the format of backups.
"""
