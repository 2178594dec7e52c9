"""From a job's options to what an agent runs."""
