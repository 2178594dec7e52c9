"""Containers with networks of their own."""
