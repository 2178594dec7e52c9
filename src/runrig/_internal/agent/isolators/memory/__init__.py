"""Holding containers to their memory where no cgroup does."""
