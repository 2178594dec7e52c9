"""The messages of the v1 APIs, one module for each protobuf package, and their encodings."""

# Clients compare this with Mesos's releases to learn what a server can do.
MESOS_VERSION = "1.12.0"
