"""Keeping tasks from filling the agent's disk.

quota     ends a container that holds more disk than it asked for
log_cap   frees the start of a long log
gc        removes the sandboxes of ended containers
trash     deletes large trees in the background
guard     acts when the disk is nearly full, by `free_space` and `writers`
"""
