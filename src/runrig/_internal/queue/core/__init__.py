"""The queue's rules, without clock, socket or disk. Start at `job_queue.py`, the one entrance.

It reads the history of ended jobs only through the `HistoryReader` that the shell gives it.

Each package imports only from those below it:

- `requests`: submitting, cancelling, retrying and removing jobs, and all that users read.
- `scheduling`: which task starts next and where, and what a job waits for until then. The
  master's allocator is another package, `runrig._internal.scheduling`.
- `execution`: what becomes of an attempt, a task and a job.
- `spec`: from a job's options to its spec, and from that to what an agent runs.
- `model`: the records and tables, in `QueueState`, and the events and effects.
"""
