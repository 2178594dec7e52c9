"""The fault simulator: the production cores under a seeded clock, network and disk.

One seed fixes a whole run, so any failure can be replayed. Start with `run`, which builds a
cluster, injects faults for a while (`injector`), heals it, and waits for all work to finish.

- The environment: `clock`, `network`, `disk`.
- Shells around the real cores: `masters`, `machine` with `supervisor`, and `queue_process`.
- The workload: `clients` has model frameworks and an operator, and `job_queue` submits jobs.
- The invariants: `checker` and `job_rules` compare the cores with the `oracle`'s record.
"""
