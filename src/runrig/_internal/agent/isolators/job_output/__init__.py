"""What a job's task leaves in its sandbox."""
