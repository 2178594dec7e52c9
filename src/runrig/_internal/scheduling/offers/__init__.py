"""The parts with which the allocator makes offers, in the order in which an agent meets them.

1. `dirty_agents` picks the next agent that is worth a look.
2. `delivery` offers what has gathered there for earmarks.
3. `selector` picks who gets the rest. It walks the DRF order that `sorter` keeps, and asks
   `eligibility` what each may have, which takes in quota and `filters`.
4. `tracker` makes the offer, and keeps it until it is answered or rescinded.
"""
