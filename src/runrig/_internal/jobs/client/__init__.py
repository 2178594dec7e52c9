"""The queue's client side, which the commands and `runrig.jobs.Client` share.

A command that submits one task spends most of its time importing, so these modules import the
standard library's cheap parts at the top, and all else where it is used.
"""
