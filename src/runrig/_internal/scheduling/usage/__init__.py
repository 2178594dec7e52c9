"""What each role and user has held over time, for fair share, budgets and reports.

Usage is an amount times the time for which it was allocated, in thousandths times seconds. Start
at `meter`, which the ledger keeps. `budgets` has what is spent in each period.
"""
