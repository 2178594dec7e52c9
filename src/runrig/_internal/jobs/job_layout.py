"""Where the files of a job's task are: `WORK_DIR/jobs/KEY/TASK_ID`, whatever the agent's id.

The HTTP API calls that directory `/jobs/KEY/TASK_ID`.
"""

ROOT = "jobs"

# In the sandbox. The logs and the results are the task's output; all else is scratch.
LOGS = ("stdout", "stderr")
RESULTS = "out"
OUTPUT = frozenset((*LOGS, RESULTS))
TEMPORARY = "tmp"
INPUTS = "runrig-in"  # A name that no task's own file or mount is likely to have.
TRANSIENT = (TEMPORARY, INPUTS)  # Deleted when the task ends, but for what its output links to.
METADATA = ".runrig"  # For Runrig's own files.
DONE = f"{METADATA}/done"
SCRIPTS = (
    f"{METADATA}/script"  # Holds the stored script, under the name that it was submitted with.
)
LOST = (
    f"{METADATA}/lost-%s"  # For a log that was deleted or cut. Its size is that of what it lacks.
)
# Says which output is in the user's own files. The task can change it, so only its user may
# follow it. It is JSON, with any of `"stdout"` and `"stderr"`: `{"path": P, "start": N, "end": N}`
# (`end` once the task has ended; no `"stderr"` in `"stdout"`'s file), and `"results": P`.
# With `end` may come `"check": [N, CRC]`, the CRC-32 of the task's own bytes from N to `end`, and
# with the results `"result_files": N`, the least number of entries that the task left there.
PLACES = f"{METADATA}/places.json"


def sandbox_of(work_dir: str, key: str, task_id: str) -> str:
    return f"{work_dir}/{ROOT}/{key}/{task_id}"
