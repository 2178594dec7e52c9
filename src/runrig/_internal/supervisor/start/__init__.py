"""From a fork to a container's program."""
