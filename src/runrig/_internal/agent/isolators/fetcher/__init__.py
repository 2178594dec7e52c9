"""Brings a command's URIs into its sandbox. All but the cache runs as the task's user."""
