"""Docker and OCI images: pulled by skopeo, and kept as layers for overlayfs.

Start at `isolator`, which gets an image from the `store`, and has `process` apply its
configuration. The store fills itself through `pull`, which runs `skopeo` and `unpack`. That is a
program of its own, and with `archive`, `attributes` and `overlay` uses only the standard library.
"""
