"""Containers with networks of their own, through CNI plugins. Start at `isolator`."""
