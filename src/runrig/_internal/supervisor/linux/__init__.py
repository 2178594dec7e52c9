"""What the supervisor, and the agent too, need of Linux: system calls, /proc and users' rights."""
