"""Copying the output of jobs' tasks from their pipes to their files.

`relays` is the supervisor's side, `relay` is the helper process that copies, and `user_files` has
what is done on a user's own file system.
"""
