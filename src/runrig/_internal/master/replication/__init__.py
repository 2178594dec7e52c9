"""The uploads and the history: too large for the store, so each master keeps a copy of its own."""
