"""The job queue: a framework that the leading master runs as a child process.

Its rules are in `core`, which has one entrance, `core/job_queue.py`. Around that:

- `channel.py`: the messages on its one connection, a socket to the master.
- `service.py`: the queue's end of that, and `shell.py`, which runs the core on the event loop.
- `routes.py` and `queries.py`: users' requests under /jobs, which the master forwards.
- `uploads.py`, `upload_records.py` and `history_store.py`: the files that it keeps.
- `receivers.py`: the command and the URL that take its notifications.

The master's end is `master/transports/queue_host.py`.
"""
