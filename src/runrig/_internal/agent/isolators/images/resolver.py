"""Finding the digest that an image's tag stands for, so that all of a job's tasks get one image."""

import asyncio

from runrig._internal.agent.isolators.config import IsolationConfig
from runrig._internal.agent.isolators.features import Features
from runrig._internal.agent.isolators.images import reference, skopeo
from runrig._internal.agent.isolators.images.store import ImageStore
from runrig._internal.agent.isolators.interface import LaunchError
from runrig._internal.base.cancellation import cancel_and_wait
from runrig._internal.jobs.agent_api import ImageResolution

# For a registry to answer. The queue waits for a minute.
_TIMEOUT, _TIMEOUT_WITH_A_COPY = 45, 15
_RETRY_DELAYS = (0.5, 1.5)
_MAX_CONCURRENT = 16


class TagResolver:
    """Answers the job queue's `ResolveImage`."""

    def __init__(self, config: IsolationConfig, features: Features, store: ImageStore) -> None:
        self._config, self._features, self._store = config, features, store
        self._limit = asyncio.Semaphore(_MAX_CONCURRENT)
        self._searches: set[asyncio.Task[ImageResolution]] = set()

    async def close(self) -> None:
        await cancel_and_wait(*self._searches, ignore_errors=True)

    async def resolve(self, name: str) -> ImageResolution:
        """Return the digest of the named image, or else that of the agent's copy, or the cause."""
        # Reading a large archive can outlast the caller, who will ask again.
        self._searches.add(search := asyncio.create_task(self._resolve(name)))
        search.add_done_callback(self._searches.discard)
        return await asyncio.shield(search)

    async def _resolve(self, name: str) -> ImageResolution:
        try:
            wanted = reference.parse(name, self._config.docker_registry)
        except LaunchError as error:
            return ImageResolution("refused", cause=str(error))
        if problem := self._features.obstacle("docker/runtime"):
            return ImageResolution(
                "unable", cause=f"The agent cannot give a container an image: {problem}"
            )
        logins = self._config.docker_config
        copy = self._store.last_known(wanted, logins)
        seconds = _TIMEOUT_WITH_A_COPY if copy else _TIMEOUT
        try:
            async with self._limit, asyncio.timeout(None if wanted.is_archive else seconds):
                digest = await skopeo.retried(
                    lambda: self._store.look_up(wanted, logins), _RETRY_DELAYS
                )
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
        if copy is None:
            return failure
        return ImageResolution("cached", copy.identity, failure.cause, copy.seen_at)
