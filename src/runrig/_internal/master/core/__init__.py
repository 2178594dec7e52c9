"""What the master decides.

Its functions take the `Cluster` and an event, and leave their effects in the cluster's outbox. They
read no clock, socket, disk or global random source.
"""
