"""pymesos finds the leader through ZooKeeper, and follows a fail-over with its task running."""

import sys

from common import allow, task
from launcher import Launcher


def main(url, *addresses):
    for address in addresses:
        allow(address)
    launcher = Launcher(url, "through-zookeeper", task("long", "sleep 600"))
    launcher.driver._framework["failover_timeout"] = 3600
    launcher.reregistered = lambda driver, master: print("MOVED", master["port"])
    with launcher:
        running = launcher.status("long", "TASK_RUNNING")
        print("LAUNCHED")
        input()
        launcher.driver.killTask(running["task_id"])
        launcher.status("long", "TASK_KILLED")
    print("PASS")


if __name__ == "__main__":
    main(*sys.argv[1:])
