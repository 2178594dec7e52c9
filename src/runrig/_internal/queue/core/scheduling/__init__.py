"""Which task starts next, and where."""
