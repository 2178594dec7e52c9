"""Limits, statistics and a sure kill, through either version of cgroups."""
