"""Who holds what, and who is offered what next. Nothing here reads a clock, socket or disk."""
