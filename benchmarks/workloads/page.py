"""The web page in Chromium, on a large cluster: how soon each view is usable, and what it costs."""

import asyncio
import shutil
import sys

from benchmarks.cluster import Cluster, RunFailed
from benchmarks.ledger import Job, Size
from benchmarks.measure import now
from benchmarks.wire import LOOPBACK, Json, get, post, post_head

JOB = Job.lasting(Size(3000, 8192))
FRAMEWORKS = 20
TASKS_PER_AGENT = 10
IDLE_S = 15  # A round of pings.
WATCHED_S = 105  # Long enough for the queue to ask about every agent again.
TRANSFERRED = "performance.getEntries().reduce((sum, entry) => sum + (entry.transferSize ?? 0), 0)"


async def views_of(cluster: Cluster, tasks: int) -> dict[str, tuple[str, str]]:
    """Each view's address, and what is on it once it is usable. An array waits behind the tasks."""
    caller = await cluster.caller()
    array = {"command": ["true"], "array": f"1-{tasks}", "cpus": 4}
    submit = post(post_head("/jobs/submit"), {"jobs": [array], "user": "bench", "key": "array"})
    cluster.doing = "submitting the array"
    while (answer := await caller.fetch(submit)).status == 503:
        print(f"Submitting again, after {answer}", file=sys.stderr)
        await asyncio.sleep(1)
    job = (await cluster.fetch(caller, submit)).json()["jobs"][0]["id"]
    task = (await cluster.fetch(caller, get("/tasks?limit=1"))).json()["tasks"][0]
    agent, framework = task["slave_id"], task["framework_id"]
    return {
        "overview": ("", ".holding"),
        "jobs": ("jobs", "tbody tr"),
        "job": (f"jobs/{job}", ".callout:has-text('.')"),
        "roles": ("roles", "tbody tr"),
        "preemption": ("preemption", "h2"),
        "agents": ("agents", ".map a"),
        "agent": (f"agents/{agent}", "tbody tr"),
        "frameworks": ("frameworks", "tbody tr"),
        "framework": (f"frameworks/{framework}", "[aria-label=Tasks] tbody tr"),
        "task_search": (f"frameworks/{framework}?q=7", "[aria-label=Tasks] tbody tr"),
    }


async def master_cores(cluster: Cluster, seconds: float) -> float:
    """The queue's process counts as the master's."""
    window = cluster.window()
    await asyncio.sleep(seconds)
    spent = window.close()
    return spent["master_cpu_s"] / spent["wall_s"]


async def run(cluster: Cluster) -> Json:
    from playwright.async_api import async_playwright

    from tests.page.browsing import FLAGS, what_is_missing

    if reason := what_is_missing():
        raise RunFailed(reason)
    agents = cluster.scaled(10_000, at_least=FRAMEWORKS)
    tasks = agents * TASKS_PER_AGENT
    frameworks = await cluster.subscribe("holder", FRAMEWORKS)
    await cluster.add_agents(agents)
    await cluster.run_tasks(frameworks, JOB, tasks, TASKS_PER_AGENT)
    views = await views_of(cluster, tasks)
    cluster.doing = "reading the page"
    await asyncio.sleep(IDLE_S / 2)
    metrics = {"master_cores_with_no_page": await master_cores(cluster, IDLE_S)}

    async with async_playwright() as playwright:
        chromium = shutil.which("chromium")
        browser = await playwright.chromium.launch(executable_path=chromium, args=FLAGS)
        for name, (address, usable) in views.items():
            cluster.doing = f"opening the view {name}"
            page = await browser.new_page()  # With an empty cache. It stays open.
            start = now()
            await page.goto(f"http://{LOOPBACK}:{cluster.port}/#/{address}")
            await page.wait_for_selector(usable)
            metrics[f"{name}_usable_ms"] = 1000 * (now() - start)
            metrics[f"{name}_kib"] = await page.evaluate(TRANSFERRED) / 1024
        cluster.doing = "watching the master"
        metrics["master_cores_with_ten_pages"] = await master_cores(cluster, WATCHED_S)
        cluster.doing = "closing the browser"
        await browser.close()
    return {"sizes": {"agents": agents, "tasks": tasks, "pages": len(views)}, "metrics": metrics}
