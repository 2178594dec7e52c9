"""What each role and user has held over time, for fair share, budgets and reports.

Usage is an amount times the time for which it was allocated, in thousandths times seconds. Start
at `meter`, which the ledger keeps. It charges each second to three things: `accounts`, which decay,
`budgets`, which start afresh in each period, and `hourly` sums, for reports.
"""
