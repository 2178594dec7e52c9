"""The master.

`server` starts it, and `runtime` runs the synchronous `core` on the event loop. `transports` bring
it what peers send. `api` and `page` read its state. `election`, `leadership` and `replication` are
for a master with standbys. For the rules, start at `core`.
"""
