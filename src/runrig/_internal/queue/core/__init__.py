"""The queue's rules. Set `Queue.now`, report an event, then call `turns.tick`."""
