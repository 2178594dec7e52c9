"""The commands with which an operator sets up and manages a cluster."""
