"""What the queue knows and stores. Start at `state.py`, which holds it all.

`records.py` has what is stored, and `messages.py` what enters and leaves the core.
"""
