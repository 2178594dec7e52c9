"""The agent's HTTP routes, by who calls them.

operator_api   operators, with `container_api`, `container_stats` and `attach`
executor_api   executors
output_api     clients of jobs, for logs and results, with `user_files`
exec_api       `runrig exec`, with `task_access`
forward_api    `runrig forward`, with the same
queue_api      the job queue
tunnel         any of these, when they come through the master's port
"""
