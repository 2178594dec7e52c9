"""Asking agents whether they have what a task needs. `core/blame.py` has the rules."""

import asyncio

import msgspec

from runrig._internal.jobs.agent_api import START_CHECK_PATH
from runrig._internal.queue.asker import Asker
from runrig._internal.queue.core import ticks
from runrig._internal.queue.core.execution.launch_failures import ANSWER_SECONDS
from runrig._internal.queue.core.model.state import Inquiry
from runrig.client import ClientError


class Inquirer(Asker):
    def ask(self, inquiry: Inquiry) -> asyncio.Task[None]:
        return self._begin(self._ask(inquiry))

    async def _ask(self, inquiry: Inquiry) -> None:
        loop, body = asyncio.get_running_loop(), msgspec.json.encode(inquiry.needs)
        asked = {
            agent_id: loop.run_in_executor(self._threads, self._has, agent_id, body)
            for agent_id in inquiry.agent_ids
        }
        # One agent that is slow must not cost the others' answers.
        _, late = await asyncio.wait(asked.values(), timeout=ANSWER_SECONDS - 1)
        for future in late:
            future.cancel()
        found = {agent_id: each.result() for agent_id, each in asked.items() if each not in late}
        answers = {agent_id: has for agent_id, has in found.items() if has is not None}
        ticks.answered(self._enter(), inquiry, answers)

    def _has(self, agent_id: str, body: bytes) -> bool | None:
        try:
            status, answer = self._post(agent_id, START_CHECK_PATH, body)
        except ClientError:
            return None
        return answer == b"true" if status == 200 else None
