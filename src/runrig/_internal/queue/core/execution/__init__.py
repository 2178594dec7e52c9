"""What becomes of tasks and jobs once they are queued."""
