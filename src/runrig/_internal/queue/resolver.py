"""Asking agents what the tags of jobs' images stand for. `core/pinning.py` has the rules."""

import asyncio

import msgspec

from runrig._internal.jobs.agent_api import RESOLVE_IMAGE_PATH, ImageResolution, ResolveImage
from runrig._internal.queue.asker import Asker
from runrig._internal.queue.core.execution import image_digests
from runrig.client import ClientError


class Resolver(Asker):
    def ask(self, question: image_digests.Question) -> asyncio.Task[None]:
        return self._begin(self._settle(question))

    async def _settle(self, question: image_digests.Question) -> None:
        run = asyncio.get_running_loop().run_in_executor
        answers: list[ImageResolution] = []
        while agents := image_digests.whom_to_ask(question, answers):
            calls = (run(self._threads, self._ask_agent, a.id, question.image) for a in agents)
            answers += await asyncio.gather(*calls)
        image_digests.answered(self._enter(), question, answers)

    def _ask_agent(self, agent_id: str, image: str) -> ImageResolution:
        try:
            status, body = self._post(
                agent_id, RESOLVE_IMAGE_PATH, msgspec.json.encode(ResolveImage(image))
            )
            if status == 200:
                return msgspec.json.decode(body, type=ImageResolution)
        except (ClientError, ValueError) as error:
            return ImageResolution("away", cause=str(error))
        cause = body.decode(errors="replace").strip()
        return ImageResolution("unable" if status == 403 else "away", cause=cause)
