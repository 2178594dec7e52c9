"""`SCRIPT`, against RUNRIG_MASTER."""

import json
import sys
import time

from runrig.jobs import Client

with Client() as cluster:
    cluster.job("1")  # Connects, as the other clients do before their clocks start.
    began = time.perf_counter()
    (task,) = cluster.submit(["sh", "-c", sys.argv[1]]).as_completed()
    print(json.dumps({"stdout": task.stdout(), "seconds": time.perf_counter() - began}))
