"""The kinds of executor. Only a `custom` one is a program; the agent itself plays the others.

Start with `command`. `job` adds the rules for the job queue's tasks, and `default` runs groups.
"""
