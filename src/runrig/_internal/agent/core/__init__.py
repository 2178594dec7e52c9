"""The agent's decisions. Nothing here reads a clock, a socket, a disk or a global random source."""
