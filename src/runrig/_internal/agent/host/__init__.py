"""The machine that the agent runs on: its resources, health, users, systemd and programs.

Nothing here knows about tasks or containers, and each module can be read alone.
"""
