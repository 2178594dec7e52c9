"""Connections between Runrig's processes, and finding the leader."""
