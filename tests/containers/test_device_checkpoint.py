"""The devices that a container was granted are known again after its agent restarts."""

import asyncio

from runrig._internal.agent.isolators.config import IsolationConfig
from runrig._internal.agent.isolators.devices import DeviceRule
from runrig._internal.agent.isolators.factory import build_pipeline
from runrig._internal.agent.isolators.interface import Launch
from runrig._internal.agent.isolators.runc_options import RuncOptions
from runrig._internal.agent.isolators.runtime.device_checkpoint import DeviceCheckpoint
from runrig._internal.agent.isolators.workspaces import Workspaces
from runrig._internal.resources import NOTHING


def executor(**fields):
    return Launch(id="one", kind="executor", sandbox="/", account=None, resources=NOTHING, **fields)


def test_a_surviving_container_has_its_rules_back(tmp_path):
    rules = (DeviceRule("c", 1, 11, "r"), DeviceRule("c", 195, 0, "rw", allow=False))
    granted = executor(runc=RuncOptions(), devices=rules)
    DeviceCheckpoint(Workspaces(tmp_path / "workspaces")).prepare(granted)

    async def restart():
        pipeline, _ = build_pipeline(IsolationConfig(launcher="posix"), tmp_path, NOTHING, ())
        await pipeline.recover([survivor := executor()], None)
        await pipeline.close()
        return survivor

    assert asyncio.run(restart()).devices == rules
