"""Finding the leading master.

Start with `masters`. It imports `master_list` or `zookeeper` only when one is needed, since every
command loads this package. `user_config` is the file that `runrig login` writes.
"""
