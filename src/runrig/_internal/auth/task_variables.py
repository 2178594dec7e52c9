"""The names under which a job's task finds its token and its cluster, and the token's form."""

TOKEN = "RUNRIG_TOKEN"
CLUSTER = "RUNRIG_CLUSTER"
SEPARATOR = "~"  # Between a token's parts, of which the task's id is the first.
