"""Limits, statistics and a sure kill, through either version of cgroups.

Start at `isolator`. `cgroup` is the interface that `v1` and `v2` implement. `setup`, `root`,
`hierarchies` and `scope` find the agent a place in the cgroup tree when it starts.
"""
