"""The master's HTTP APIs, which read the core and pass it what peers send."""
