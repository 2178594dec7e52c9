"""The fault simulator: the production cores under a seeded clock, network and disk."""
