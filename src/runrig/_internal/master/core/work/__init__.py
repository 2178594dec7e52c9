"""Resources on their way from an offer to a task, and back. Start at `offers`, then `accept`.

Whom to offer what, and whom to preempt, is decided in `runrig._internal.scheduling`. This package
keeps that informed, and turns its decisions into events and orders.
"""
