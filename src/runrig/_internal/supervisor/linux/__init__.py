"""What the supervisor needs of Linux."""
