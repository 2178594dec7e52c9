"""What happens to agents. Read `state.agent_registry` first, for the states and moves.

`links` receives what agents send. `admission` and `reports` take one in, `liveness` finds that it
is unreachable, and `removal` takes it out. `drains` and `maintenance` are the operator's part,
and `conditions` acts on what an agent says is wrong with its machine.
"""
