"""Takes each container through the isolators: forwards to prepare it, backwards to destroy it.

Most isolators finish at once, and a task for each launch would be costly. So the steps are a
generator that yields only what must be awaited, and the event loop is used only from the first such
step on.
"""

import asyncio
from collections.abc import Awaitable, Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

from runrig._internal.agent.container_types import GpuMeasurement, Limitation, Measurement
from runrig._internal.agent.isolators.interface import (
    Isolator,
    Launch,
    LaunchError,
    OnLimitation,
    is_machine_fault,
)
from runrig._internal.base.logs import Logger
from runrig._internal.resources import Ranges, Resources
from runrig.wire import mesos

_log = Logger(__name__)

Prepared = Callable[[LaunchError | None], None]


class Pipeline:
    """The isolators, in order. A callback is called before its method returns if none waits."""

    def __init__(self, isolators: Sequence[Isolator]) -> None:
        self._isolators = isolators
        self._preparing: dict[Launch, _Preparation] = {}  # Those that wait for an isolator.
        self._destroying: set[asyncio.Task[None]] = set()

    async def recover(self, running: Iterable[Launch], report: OnLimitation) -> None:
        """Take up the surviving containers, as they were given to `prepare`. Call this first."""
        launches = {launch.id: launch for launch in running}
        for launch in launches.values():
            launch.isolators_reached = len(self._isolators)
        for isolator in reversed(self._isolators):
            await isolator.recover(launches, report)

    @property
    def failed_gpus(self) -> tuple[str, ...]:
        return tuple(phrase for isolator in self._isolators for phrase in isolator.failed_gpus)

    @property
    def taken_ports(self) -> Ranges:
        return sum((isolator.taken_ports for isolator in self._isolators), Ranges(()))

    def watch_condition(self, on_change: Callable[[], None]) -> None:
        """Have `on_change` called whenever `failed_gpus` or `taken_ports` changes."""
        for isolator in self._isolators:
            isolator.on_condition = on_change

    def prepare(self, launch: Launch, done: Prepared) -> None:
        """Have each isolator prepare the container, and call `done` with any error.

        `destroy` must follow, even after a failure. If it comes first, `done` is not called.
        """
        steps = self._preparations(launch)
        try:
            waiting = next(steps, None)
        except Exception as error:
            done(_as_launch_error(error))
            return
        if waiting is None:
            done(None)
            return

        def finished(error: LaunchError | None) -> None:
            del self._preparing[launch]
            done(error)

        self._preparing[launch] = _Preparation(waiting, steps, finished)

    def update(self, launch: Launch, resources: Resources, limits: Mapping[str, float]) -> None:
        """Change a container's resources and limits."""
        launch.resources, launch.limits = resources, limits
        for isolator in self._isolators[: launch.isolators_reached]:
            try:
                isolator.update(launch)
            except OSError as error:
                _log.error(
                    "Cannot change the limits of container {container_id}: {}",
                    error,
                    container_id=launch.id,
                )

    def usage(self, launch: Launch) -> dict[str, Any]:
        """Return fields of `ResourceStatistics`, which outrank what /proc says. For a thread."""
        fields: dict[str, Any] = {}
        if launch not in self._preparing:
            for isolator in self._isolators[: launch.isolators_reached]:
                fields |= isolator.usage(launch)
        return fields

    def measure(self, launch: Launch) -> Measurement:
        """Return what an isolator has counted of a running container. For a thread."""
        found = (isolator.measure(launch) for isolator in self._isolators)
        return next(filter(None, found), Measurement())

    def measure_gpus(self, launch: Launch, since: float, now: float) -> GpuMeasurement | None:
        found = (isolator.measure_gpus(launch, since, now) for isolator in self._isolators)
        return next(filter(None, found), None)

    def destroy(self, launch: Launch, done: Callable[[Limitation | None], None]) -> None:
        """Undo what was prepared, and call `done` with the limit that was exceeded, if any.

        The container's first process has ended or never began, and its children are destroyed.
        """
        isolators, launch.isolators_reached = self._isolators[: launch.isolators_reached], 0
        preparation = self._preparing.pop(launch, None)
        limitation = None if preparation else _limitation_of(launch, isolators)
        steps = _destructions(launch, preparation, isolators)
        if (waiting := next(steps, None)) is None:
            done(limitation)
            return
        task = asyncio.create_task(_finish_destroying(waiting, steps))
        self._destroying.add(task)
        task.add_done_callback(self._destroying.discard)
        task.add_done_callback(lambda _: done(limitation))

    async def prune_images(self, excluded: Sequence[mesos.Image]) -> None:
        for isolator in self._isolators:
            await isolator.prune_images(excluded)

    async def close(self) -> None:
        """Abandon unfinished preparations, and close the isolators. Prepared containers run on."""
        for launch in list(self._preparing):
            self.destroy(launch, lambda _: None)
        while self._destroying:
            await asyncio.wait(self._destroying)
        for isolator in reversed(self._isolators):
            await isolator.close()

    def _preparations(self, launch: Launch) -> Iterator[Awaitable[None]]:
        for isolator in self._isolators:
            launch.isolators_reached += 1
            if (waiting := isolator.prepare(launch)) is not None:
                yield waiting


class _Preparation:
    """The steps of `prepare` that are left once one has had to wait."""

    def __init__(
        self, first: Awaitable[None], rest: Iterator[Awaitable[None]], done: Prepared
    ) -> None:
        self._rest, self._done = rest, done
        self._abandoned = False
        self._begin(first)

    def abandon(self) -> Awaitable[object]:
        self._abandoned = True
        self._step.cancel()
        return asyncio.gather(self._step, return_exceptions=True)

    def _begin(self, waiting: Awaitable[None]) -> None:
        self._step = asyncio.ensure_future(waiting)
        self._step.add_done_callback(self._go_on)

    def _go_on(self, step: asyncio.Future[None]) -> None:
        if self._abandoned or step.cancelled():
            return
        failure = None
        try:
            step.result()
            if (waiting := next(self._rest, None)) is not None:
                self._begin(waiting)
                return
        except Exception as error:
            failure = _as_launch_error(error)
        self._done(failure)


def _as_launch_error(error: Exception) -> LaunchError:
    if isinstance(error, LaunchError):
        return error
    message = f"Cannot prepare the container: {error}"
    if isinstance(error, OSError):
        return LaunchError(message, machine_fault=is_machine_fault(error), errno=error.errno)
    _log.error("Failed to prepare a container", exc_info=error)
    return LaunchError(message)


def _limitation_of(launch: Launch, isolators: Sequence[Isolator]) -> Limitation | None:
    for isolator in isolators:
        try:
            if limitation := isolator.limitation(launch):
                return limitation
        except Exception:
            _log.exception(
                "Failed to check the limits of container {container_id}", container_id=launch.id
            )
    return None


def _destructions(
    launch: Launch, preparation: _Preparation | None, isolators: Sequence[Isolator]
) -> Iterator[Awaitable[object]]:
    if preparation:
        yield preparation.abandon()
    for isolator in reversed(isolators):
        try:
            if (waiting := isolator.destroy(launch)) is not None:
                yield waiting
        except Exception:
            _log.exception(
                "Failed to clear up after container {container_id}", container_id=launch.id
            )


async def _finish_destroying(first: Awaitable[object], rest: Iterator[Awaitable[object]]) -> None:
    waiting: Awaitable[object] | None = first
    while waiting is not None:
        try:
            await waiting
        except Exception:
            _log.exception("Failed to clear up after a container")
        waiting = next(rest, None)
