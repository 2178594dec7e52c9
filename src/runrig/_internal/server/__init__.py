"""What the shells of the master and the agent share: HTTP, event streams and large answers."""
