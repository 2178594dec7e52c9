"""The messages of the v1 APIs, one module for each protobuf package, and their encodings.

The classes are the schema, and keep Mesos's names. `_schema` says how one is declared, `_fields`
reads that back, and `codec` encodes by it. The `.proto` files are rendered from them, by
`python -m tools.render_proto`.
"""

# Clients compare this with Mesos's releases to learn what a server can do.
MESOS_VERSION = "1.12.0"
