"""Who is offered what, and who is preempted. Nothing here reads a clock, socket or disk."""
