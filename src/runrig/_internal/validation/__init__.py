"""Checks of Mesos's messages that the master and the agent both make.

`command` is for commands, secrets and checks, and `container` for a ContainerInfo. They refuse what
is wrong on any agent. What one agent cannot do is for that agent to refuse.
"""
