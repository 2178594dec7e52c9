"""How schedulers, operators, agents and the job queue reach the core.

A transport decodes what its peer sends, passes it to `core.master.Master` with the caller that was
authenticated, and encodes what comes back. It holds no rule. Start at `v1_scheduler`.
"""
