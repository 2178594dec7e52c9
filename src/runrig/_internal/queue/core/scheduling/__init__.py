"""Which task starts next, and where. A job passes through these in order:

1. `feasibility.py` refuses it if no agent, or its role's limits, could ever hold it.
2. `model/pending.py` gives it its place among the role's jobs, once it is ready to start.
3. `demand.py` asks the master for what it needs. Here it waits for room, and for quota.
4. `placement.py` starts it in an offer, unless `backfill.py` reserves that for an earlier job, or
   `limit_checks.py` finds that its user may have no more.
5. `preemption.py` chooses what gives way when the master wants the room back.
"""
