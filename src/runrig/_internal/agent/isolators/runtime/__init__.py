"""From a ContainerInfo to a container that runc runs."""
