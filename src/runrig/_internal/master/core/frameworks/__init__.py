"""The master's side of the scheduler API, whatever the transport. Start at `calls`."""
