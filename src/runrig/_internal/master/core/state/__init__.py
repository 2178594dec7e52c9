"""What the master knows, and what of that it stores.

`records` has the agents, frameworks and tasks. `agent_registry` and `framework_registry` say which
state each is in, and which moves are legal. `registry` is the format on disk.
"""
