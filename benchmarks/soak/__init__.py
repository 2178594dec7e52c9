"""A cluster of real processes, of which one is killed every few seconds."""
