"""`POST /internal/images/resolve`: telling the job queue what an image's tag stands for."""

import asyncio

import msgspec

from runrig._internal.agent.isolators.config import IsolationConfig
from runrig._internal.agent.isolators.features import Features, missing_requirement
from runrig._internal.agent.isolators.images import reference, skopeo
from runrig._internal.agent.isolators.images.store import ImageStore
from runrig._internal.agent.isolators.interface import LaunchError
from runrig._internal.base.cancellation import cancel_and_wait
from runrig._internal.base.errors import ErrorCode, Refusal
from runrig._internal.jobs import agent_api
from runrig._internal.jobs.agent_api import ImageResolution
from runrig._internal.server.messages import Reply, Request, Response

# For a registry to answer. The queue waits for a minute.
_SECONDS, _SECONDS_WITH_A_COPY = 45, 15
_PAUSES = (0.5, 1.5)
_AT_ONCE = 16


class TagResolver:
    def __init__(self, config: IsolationConfig, features: Features, store: ImageStore) -> None:
        self._config, self._features, self._store = config, features, store
        self._limit = asyncio.Semaphore(_AT_ONCE)
        self._searches: set[asyncio.Task[ImageResolution]] = set()

    async def answer(self, request: Request) -> Reply:
        if not request.caller.is_operator:  # As the queue is.
            raise Refusal(
                "Only the job queue or an operator may have an image looked up", ErrorCode.FORBIDDEN
            )
        try:
            name = msgspec.json.decode(request.body, type=agent_api.ResolveImage).image
        except ValueError as error:
            raise Refusal(f"This is no request to look up an image: {error}") from None
        # Reading a large archive can outlast the caller, who will ask again.
        self._searches.add(search := asyncio.create_task(self.resolve(name)))
        search.add_done_callback(self._searches.discard)
        return Response(200, msgspec.json.encode(await asyncio.shield(search)), "application/json")

    async def close(self) -> None:
        await cancel_and_wait(*self._searches, ignore_errors=True)

    async def resolve(self, name: str) -> ImageResolution:
        try:
            wanted = reference.parse(name, self._config.docker_registry)
        except LaunchError as error:
            return ImageResolution("refused", cause=str(error))
        allowed = self._features.allows("docker/runtime")
        if (
            problem := missing_requirement("docker/runtime")
            if allowed
            else "its --isolation lacks docker/runtime"
        ):
            return ImageResolution(
                "unable", cause=f"The agent cannot give a container an image: {problem}"
            )
        logins = self._config.docker_config
        copy = self._store.last_known(wanted, logins)
        seconds = _SECONDS_WITH_A_COPY if copy else _SECONDS
        try:
            async with self._limit, asyncio.timeout(None if wanted.is_archive else seconds):
                digest = await skopeo.retried(lambda: self._store.look_up(wanted, logins), _PAUSES)
            return ImageResolution("found", digest)
        except skopeo.PullRefused as error:
            return ImageResolution("refused", cause=str(error))
        except TimeoutError:
            cause = f"Cannot pull the image {wanted}: its registry has not answered in {seconds}s"
            failure = ImageResolution("unreachable", cause=cause)
        except skopeo.RegistryUnreachable as error:
            failure = ImageResolution("unreachable", cause=str(error))
        except (LaunchError, OSError) as error:
            failure = ImageResolution("unable", cause=str(error))
        return (
            ImageResolution("cached", copy.identity, failure.cause, copy.seen_at)
            if copy
            else failure
        )
