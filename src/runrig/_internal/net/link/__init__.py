"""The private connection that an agent opens to the master."""
