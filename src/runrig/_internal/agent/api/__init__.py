"""The agent's HTTP routes: for operators, executors, clients of jobs and the queue."""
