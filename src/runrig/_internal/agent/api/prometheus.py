"""The agent's metrics for Prometheus, from those that it has under Mesos's names."""

from collections.abc import Iterator, Mapping

from runrig._internal.server.prometheus import Family, by, counter, gauge


def families(snapshot: Mapping[str, float]) -> Iterator[Family]:
    def each(label: str, pattern: str, *keys: str) -> list[tuple[dict[str, str], float]]:
        return by(label, {key: snapshot[f"slave/{pattern.format(key)}"] for key in keys})

    resources = ("cpus", "mem", "disk", "gpus")
    yield gauge(
        "agent_registered", "1 while a master has admitted it.", snapshot["slave/registered"]
    )
    yield gauge(
        "agent_capacity",
        "What the agent has; mem and disk in MiB.",
        each("resource", "{}_total", *resources),
    )
    yield gauge(
        "agent_allocated",
        "What its tasks and executors hold; mem and disk in MiB.",
        each("resource", "{}_used", *resources),
    )
    yield gauge(
        "agent_tasks",
        "Tasks that have not ended.",
        each("state", "tasks_{}", "staging", "starting", "running", "killing"),
    )
    yield counter(
        "agent_tasks_ended",
        "Tasks that have ended.",
        each("state", "tasks_{}", "finished", "failed", "killed", "lost", "gone"),
    )
    yield counter(
        "agent_launch_errors",
        "Containers that could not be started.",
        snapshot["slave/container_launch_errors"],
    )
