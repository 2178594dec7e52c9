"""Docker and OCI images: pulled by skopeo, and kept as layers for overlayfs."""
