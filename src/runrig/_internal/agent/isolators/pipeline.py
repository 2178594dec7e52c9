"""Takes each container through the isolators: forwards to prepare it, backwards to destroy it."""

import asyncio
from collections.abc import Awaitable, Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from runrig._internal.agent.isolators.interface import (
    Isolator,
    Launch,
    LaunchError,
    Limitation,
    OnLimitation,
    is_machine_fault,
)
from runrig._internal.base.logs import Logger
from runrig._internal.net.http_server.routes import Router
from runrig._internal.resources import Resources
from runrig.wire import mesos

_log = Logger(__name__)

Prepared = Callable[[LaunchError | None], None]


@dataclass(slots=True)
class _Entry:
    launch: Launch
    reached: int  # How many isolators have begun to prepare it.
    preparing: "_Preparation | None" = None


class Pipeline:
    """A callback is called before the method returns if no isolator had to wait."""

    def __init__(self, isolators: Sequence[Isolator]) -> None:
        self._isolators = isolators
        self._entries: dict[str, _Entry] = {}
        self._destroying: set[asyncio.Task[None]] = set()

    async def recover(self, running: Iterable[Launch], report: OnLimitation) -> None:
        """Call this first, with the surviving containers as they were given to `prepare`."""
        launches = {launch.id: launch for launch in running}
        for launch in launches.values():
            self._entries[launch.id] = _Entry(launch, len(self._isolators))
        for isolator in reversed(self._isolators):
            await isolator.recover(launches, report)

    @property
    def failed_gpus(self) -> tuple[str, ...]:
        return tuple(phrase for isolator in self._isolators for phrase in isolator.failed_gpus)

    def watch_condition(self, on_change: Callable[[], None]) -> None:
        for isolator in self._isolators:
            isolator.on_condition = on_change

    def find(self, container_id: str) -> Launch | None:
        entry = self._entries.get(container_id)
        return entry.launch if entry else None

    def prepare(self, launch: Launch, done: Prepared) -> None:
        """`destroy` must follow, even after a failure. If it comes first, `done` is not called."""
        entry = self._entries[launch.id] = _Entry(launch, 0)
        steps = self._preparations(entry)
        try:
            waiting = next(steps, None)
        except Exception as error:
            done(_as_launch_error(error))
            return
        if waiting is None:
            done(None)
        else:
            entry.preparing = _Preparation(entry, waiting, steps, done)

    def update(self, container_id: str, resources: Resources, limits: Mapping[str, float]) -> None:
        if entry := self._entries.get(container_id):
            entry.launch.resources, entry.launch.limits = resources, limits
            for isolator in self._isolators[: entry.reached]:
                try:
                    isolator.update(entry.launch)
                except OSError as error:
                    _log.error(
                        "Cannot change the limits of container {container_id}: {}",
                        error,
                        container_id=container_id,
                    )

    def usage(self, container_id: str) -> dict[str, Any]:
        """Fields of `ResourceStatistics`, which outrank what /proc says. For a thread."""
        fields: dict[str, Any] = {}
        if (entry := self._entries.get(container_id)) and not entry.preparing:
            for isolator in self._isolators[: entry.reached]:
                fields |= isolator.usage(entry.launch)
        return fields

    def destroy(self, container_id: str, done: Callable[[Limitation | None], None]) -> None:
        """For a container whose first process has ended or never began, after its children."""
        if (entry := self._entries.pop(container_id, None)) is None:
            done(None)
            return
        isolators = self._isolators[: entry.reached]
        limitation = None if entry.preparing else _limitation_of(entry.launch, isolators)
        steps = _destructions(entry, isolators)
        if (waiting := next(steps, None)) is None:
            done(limitation)
            return
        task = asyncio.create_task(_finish_destroying(waiting, steps))
        self._destroying.add(task)
        task.add_done_callback(self._destroying.discard)
        task.add_done_callback(lambda _: done(limitation))

    def add_routes(self, router: Router) -> None:
        for isolator in self._isolators:
            isolator.add_routes(router)

    async def prune_images(self, excluded: Sequence[mesos.Image]) -> None:
        for isolator in self._isolators:
            await isolator.prune_images(excluded)

    async def close(self) -> None:
        """Containers that are prepared and not destroyed run on."""
        for entry in list(self._entries.values()):
            if entry.preparing:
                self.destroy(entry.launch.id, lambda _: None)
        while self._destroying:
            await asyncio.wait(self._destroying)
        for isolator in reversed(self._isolators):
            await isolator.close()

    def _preparations(self, entry: _Entry) -> Iterator[Awaitable[None]]:
        for isolator in self._isolators:
            entry.reached += 1
            if (waiting := isolator.prepare(entry.launch)) is not None:
                yield waiting


class _Preparation:
    """The steps that are left once one has to wait."""

    def __init__(
        self, entry: _Entry, first: Awaitable[None], rest: Iterator[Awaitable[None]], done: Prepared
    ) -> None:
        self._entry, self._rest, self._done = entry, rest, done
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
        self._entry.preparing = None
        self._done(failure)


def _as_launch_error(error: Exception) -> LaunchError:
    if isinstance(error, LaunchError):
        return error
    if not isinstance(error, OSError):
        _log.error("Failed to prepare a container", exc_info=error)
    return LaunchError(
        f"Cannot prepare the container: {error}", machine_fault=is_machine_fault(error)
    )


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


def _destructions(entry: _Entry, isolators: Sequence[Isolator]) -> Iterator[Awaitable[object]]:
    if entry.preparing:
        yield entry.preparing.abandon()
    for isolator in reversed(isolators):
        try:
            if (waiting := isolator.destroy(entry.launch)) is not None:
                yield waiting
        except Exception:
            _log.exception(
                "Failed to clear up after container {container_id}", container_id=entry.launch.id
            )


async def _finish_destroying(first: Awaitable[object], rest: Iterator[Awaitable[object]]) -> None:
    waiting: Awaitable[object] | None = first
    while waiting is not None:
        try:
            await waiting
        except Exception:
            _log.exception("Failed to clear up after a container")
        waiting = next(rest, None)
