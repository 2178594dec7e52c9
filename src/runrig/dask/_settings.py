"""What a cluster and its workers agree on."""

EXPIRED = "runrig_worker_expired"  # The call to the scheduler that asks for a successor.
NOTICE = "USR1"
SECURITY_VARIABLE = "WORKER_TLS_KEYS"
