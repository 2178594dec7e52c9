"""`runrig get`: copying a job's results to this machine. Start with `collection.py`."""
