"""Faults that users of other cluster managers have reported, and bad input."""
