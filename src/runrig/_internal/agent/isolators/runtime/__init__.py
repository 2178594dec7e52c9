"""From a ContainerInfo to a container that runc runs.

`container_info` checks it. The isolators of `docker`, `volumes`, `namespaces`, `privileges` and the
rest each add their part to the launch's `RuncOptions`. Last, `runc` writes those out through
`oci_spec`. A launch to which none has added anything is a plain process, and skips runc.
"""
