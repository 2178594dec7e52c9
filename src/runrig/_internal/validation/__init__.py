"""Checks of Mesos's messages that the master and the agent both make."""
