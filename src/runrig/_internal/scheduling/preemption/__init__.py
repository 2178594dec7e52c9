"""Winning back guarantees that were lent, and gathering room for large requests.

Start at `preemptor`, which runs the rounds. A round reads a `view` of the allocator and of the
running `workload`, tries its decisions on a `snapshot`, and returns a plan. Only the preemptor
changes the allocator. The steps of a round are:

1. `coverage`: which tasks a guarantee protects, and which requests, within their `allowances`;
2. `ideal_shares`: which roles have a debt, and so pay first;
3. `claims`: room for each covered request that has none (`satisfied_demand`), and for frameworks
   that state no demand (`implicit_demand`), at the expense of `victims`;
4. `own_priority`: exchanges among each user's own work, which is all that their priority does;
5. `stale_offers` and `starvation`: earmarks without victims, made even when preemption is off.

docs/preemption.md has the rules as an operator sees them.
"""
