"""What the job queue, its clients and the agents agree on about jobs."""
