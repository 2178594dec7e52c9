"""The output of jobs' tasks."""
