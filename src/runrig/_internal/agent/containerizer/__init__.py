"""Starts and ends containers, through the isolators and the supervisor."""
