"""Finding the leading master. Commands import this on every start, so it imports little."""
