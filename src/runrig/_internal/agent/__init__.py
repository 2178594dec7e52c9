"""The agent. `core` decides, and the modules beside it connect that to the machine."""
