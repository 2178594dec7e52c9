"""The job queue: a framework with a synchronous core, which the leading master runs."""
