"""Stand-ins for real machines."""
