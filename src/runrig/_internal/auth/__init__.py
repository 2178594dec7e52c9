"""Credentials and ACLs."""
