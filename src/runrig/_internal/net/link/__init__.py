"""The link: the one connection between an agent and its master, which the agent dials.

Start with `messages`, which is all that the cores import. `connection` has both ends, `dialer`
keeps the agent's end open, and `channels` carries byte streams inside it.
"""
