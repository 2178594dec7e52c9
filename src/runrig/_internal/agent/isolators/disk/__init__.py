"""Keeping tasks from filling the disk."""
