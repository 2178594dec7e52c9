"""What users ask of the queue."""
