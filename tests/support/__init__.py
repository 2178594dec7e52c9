"""Real clusters for tests, and clients that share no code with Runrig."""
