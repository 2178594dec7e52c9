"""What a cluster and its workers agree on."""

NOTICE = "USR1"
SECURITY_VARIABLE = "WORKER_TLS_KEYS"
