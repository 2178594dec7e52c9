"""Programs that generate parts of the repository."""
