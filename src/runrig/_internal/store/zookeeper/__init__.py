"""The election of a leader, and its store, on ZooKeeper.

Start with `election` or `records`. Both work through a `session`, and `nodes` fences the store's
writes. kazoo is slow to import, so import these modules only once ZooKeeper is wanted.
"""
