"""The election of a leader, and its store, on ZooKeeper. Importing kazoo is slow: do so late."""
