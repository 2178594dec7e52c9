"""What a bare `runrig status` prints: the cluster and its present jobs, on one screen.

Each part gets an equal share of the lines, and passes on those that it does not need. Whatever is
cut is counted at the end, with the option that shows it.
"""

import math
import shutil
from collections.abc import Sequence

from runrig._internal.cli.cluster.overview import ClusterOverview
from runrig._internal.cli.jobs.listing import jobs_table
from runrig._internal.cli.output import clipped, note
from runrig._internal.jobs.client.queue import Document, QueueClient
from runrig._internal.net.errors import ClientError

_RECENT = "3d"  # For so long a failure is shown, which outlasts a weekend.

_WITHOUT_A_TERMINAL = (100, 24)
_FEWEST_COLUMNS, _FEWEST_LINES, _MOST_LINES = 60, 16, 100
_OTHER_LINES = 7  # Two headings, a gap, two lines on what is cut, and the prompt above and below.
_FRAMEWORK_LINES = 2  # A gap and a heading.
_LINES_OF_A_REMARK = 3


def show(cluster: ClusterOverview, queue: QueueClient) -> None:
    width, height = shutil.get_terminal_size(_WITHOUT_A_TERMINAL)
    width, height = max(width, _FEWEST_COLUMNS), min(max(height, _FEWEST_LINES), _MOST_LINES)
    try:
        pages = {
            "running": queue.read("", state="running", limit=height),
            "waiting": queue.read("", state="waiting", limit=height),
            "recently failed": queue.read("", state="failed", since=_RECENT, limit=height),
        }
    except ClientError:  # The agents are shown even if the queue does not answer.
        print(cluster.agents_table([], height - _OTHER_LINES, width), end="\n\n", flush=True)
        raise
    listed = [job for page in pages.values() for job in page["jobs"]]
    remarks = [clipped(each, _LINES_OF_A_REMARK * width) for each in cluster.remarks(listed)]
    heights = [math.ceil(len(each) / width) for each in remarks]
    frameworks = cluster.other_frameworks
    room = height - _OTHER_LINES - (_FRAMEWORK_LINES if frameworks else 0)
    wanted = [cluster.agents, sum(heights), frameworks, *(page["total"] for page in pages.values())]
    agent_rows, remark_lines, framework_rows, *job_rows = _shares(wanted, room)

    shown_remarks = _those_that_fit(remarks, heights, remark_lines)
    print(cluster.agents_table(listed, agent_rows, width), *shown_remarks, sep="\n")
    if frameworks:
        print(f"\n{cluster.frameworks_table(listed, framework_rows, width)}")
    jobs: dict[str, Document] = {}  # By id, since one may have changed state between the reads.
    more_jobs = {}
    for (kind, page), rows in zip(pages.items(), job_rows, strict=True):
        jobs |= {job["id"]: job for job in page["jobs"][:rows]}
        more_jobs[kind] = page["total"] - rows
    print(
        f"\n{jobs_table(queue, [*jobs.values()], width) if jobs else _no_jobs(queue)}", flush=True
    )

    _mention(more_jobs, "see --all, --state")
    more_of_the_cluster = {
        "agents (added up)": cluster.agents if cluster.agents > agent_rows else 0,
        "remarks": len(remarks) - len(shown_remarks),
        "frameworks": frameworks - framework_rows,
    }
    _mention(more_of_the_cluster, "see --all")


def _shares(wanted: Sequence[int], room: int) -> list[int]:
    """Divide the lines evenly, but give no part more than it wants."""
    shares = [0] * len(wanted)
    for place, part in enumerate(sorted(range(len(wanted)), key=wanted.__getitem__)):
        shares[part] = min(wanted[part], room // (len(wanted) - place))
        room -= shares[part]
    return shares


def _those_that_fit(texts: Sequence[str], heights: Sequence[int], room: int) -> list[str]:
    fitting = []
    for text, height in zip(texts, heights, strict=True):
        if height <= room:
            fitting.append(text)
            room -= height
    return fitting


def _no_jobs(queue: QueueClient) -> str:
    if ended := queue.read("", limit=0)["total"]:
        return f"No unfinished jobs or recent failures; --all lists {ended:,} that ended."
    return "No jobs."


def _mention(counts: dict[str, int], advice: str) -> None:
    if parts := [f"{count:,} {kind}" for kind, count in counts.items() if count > 0]:
        note(f"not listed: {', '.join(parts)}; {advice}")
