"""What the job queue, its clients and the agents agree on about jobs.

Start with `options/table.py`, which declares what a job can ask for, and `api.py`, which has the
bodies under /jobs. `agent_api.py` is what the queue asks of agents, `job_layout.py` and `output/`
say where a task's output is and how it travels, and `client/` is the queue's client side.
"""
