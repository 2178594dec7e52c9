"""How Runrig's programs talk to each other.

`http_server` serves the APIs, and `http_client` calls them. `discovery` finds the leading master,
and `leader_client` sends blocking requests to it through fail-overs. `link` is an agent's
connection to its master, on the framed messages of `messaging`. `duplex` carries byte streams
between a client and an agent.
"""
