"""Three ways to run Runrig without machines. All use the production code that they test.

- `replay` runs a trace of past jobs (`traces`) through the queue and the master.
- `faults` runs the master, agents and queue through crashes, partitions and failing disks.
- `emulator` poses as many agents to a real master, to test it at scale.
"""
