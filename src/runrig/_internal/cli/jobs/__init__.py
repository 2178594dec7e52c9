"""The commands of the job queue. `submit` and `run` must start quickly, so imports are lazy."""
