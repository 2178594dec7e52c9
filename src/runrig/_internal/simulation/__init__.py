"""Trace replay, emulated agents, and the fault simulator."""
