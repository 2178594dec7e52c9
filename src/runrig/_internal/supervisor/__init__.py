"""The program that starts, signals and reaps an agent's processes, and outlives the agent.

A fork costs in proportion to the memory that a process has, and to how much of it both halves then
touch. So it runs under `python -I -S`, and this package imports only a little of the standard
library. It imports nothing late, since an upgrade may have replaced the files by then.
"""
