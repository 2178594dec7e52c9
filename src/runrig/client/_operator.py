"""The master's operator API."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Self, TypeVar

from msgspec.structs import replace

from runrig._internal.auth import login as login
from runrig._internal.net.discovery.masters import Masters
from runrig._internal.net.errors import Unreachable
from runrig._internal.net.http_client.protocol import quoted
from runrig.client._builders import nanoseconds
from runrig.client._subscription import OnDisconnect, Subscription
from runrig.client._transport import ApiTransport
from runrig.wire import maintenance, mesos
from runrig.wire.google import Duration
from runrig.wire.master import Call, Event, Response
from runrig.wire.quota import QuotaConfig

_Body = TypeVar("_Body")


class Operator:
    """Reads and changes the cluster. A change returns once the master has accepted it."""

    def __init__(
        self,
        master: str | None = None,
        *,
        credential: login.Credential | None = None,
        protobuf: bool = False,
        timeout: float = 30.0,
        reconnect_timeout: float | None = None,
        heartbeat_timeout: float | None = None,
    ) -> None:
        self._transport = ApiTransport(
            Masters(master, credential=credential),
            "/api/v1",
            protobuf=protobuf,
            timeout=timeout,
        )
        self._subscription = Subscription(
            self._transport,
            Event,
            lambda: Call("SUBSCRIBE"),
            reconnect_timeout=reconnect_timeout,
            heartbeat_timeout=heartbeat_timeout,
        )

    def call(self, call: Call) -> Response:
        """Make any call but SUBSCRIBE. The response is empty if the call has no answer."""
        if call.type == "SUBSCRIBE":
            raise ValueError("to subscribe, iterate over events()")
        reads = (call.type or "").startswith(("GET_", "LIST_", "READ_", "EXPLAIN"))
        body = self._transport.call(call, idempotent=reads)
        return self._transport.decode(Response, body) if body else Response()

    def events(self, *, on_disconnect: OnDisconnect | None = None) -> Iterator[Event]:
        """Yield events until `close`. Each new connection begins with the state, in SUBSCRIBED."""
        while event := self._subscription.next_event(on_disconnect):
            if event.subscribed:
                self._subscription.confirm(event.subscribed.heartbeat_interval_seconds)
            yield event

    def close(self) -> None:
        self._transport.abort()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    # Reads

    def state(self) -> Response.GetState:
        """Return the agents, frameworks, executors and tasks, all at one moment."""
        return _present(self.call(Call("GET_STATE")).get_state)

    def agents(self) -> Response.GetAgents:
        return _present(self.call(Call("GET_AGENTS")).get_agents)

    def lost_agents(self) -> tuple[Response.GetLostAgents.Agent, ...]:
        """Return the agents that are unreachable, or have not returned since the master started."""
        return _present(self.call(Call("GET_LOST_AGENTS")).get_lost_agents).agents

    def frameworks(self) -> Response.GetFrameworks:
        return _present(self.call(Call("GET_FRAMEWORKS")).get_frameworks)

    def tasks(self) -> Response.GetTasks:
        return _present(self.call(Call("GET_TASKS")).get_tasks)

    def use(self) -> tuple[Response.GetUse.Task, ...]:
        """Return what frameworks' running tasks really use. Jobs have theirs in their status."""
        return _present(self.call(Call("GET_USE")).get_use).tasks

    def metrics(self) -> dict[str, float]:
        answer = self.call(Call("GET_METRICS", get_metrics=Call.GetMetrics())).get_metrics
        return {metric.name: metric.value or 0.0 for metric in _present(answer).metrics}

    def teardown(self, framework_id: mesos.FrameworkID) -> None:
        """Remove a framework and kill its tasks."""
        self.call(Call("TEARDOWN", teardown=Call.Teardown(framework_id)))

    # Demand and preemption

    def explain(
        self, framework_id: mesos.FrameworkID, request: mesos.Request
    ) -> tuple[Response.Explain.Reason, ...]:
        """Return why the framework is not offered this, with a count of agents for each reason."""
        answer = self.call(Call("EXPLAIN", explain=Call.Explain(framework_id, request))).explain
        return _present(answer).reasons

    def preemption(self) -> Response.GetPreemption:
        """Return the tasks that are asked for, and each role's demand, ideal share and debt."""
        return _present(self.call(Call("GET_PREEMPTION")).get_preemption)

    # Roles

    def accounts(self) -> dict[str, Response.GetAccounts.Role]:
        """Return what each role is offered, allocated, reserved and consumes, with sub-roles."""
        answer = _present(self.call(Call("GET_ACCOUNTS")).get_accounts)
        return {role.name: role for role in answer.roles}

    def shares(self) -> Response.GetShares:
        """Return each role's and user's decayed usage, share and rank."""
        return _present(self.call(Call("GET_SHARES")).get_shares)

    def weights(self) -> dict[str, float]:
        """Return the weights that have been set. Any other role weighs 1."""
        answer = _present(self.call(Call("GET_WEIGHTS")).get_weights)
        return {info.role or "*": info.weight for info in answer.weight_infos}

    def update_weights(self, weights: Mapping[str, float]) -> None:
        infos = tuple(mesos.WeightInfo(weight, role) for role, weight in weights.items())
        self.call(Call("UPDATE_WEIGHTS", update_weights=Call.UpdateWeights(infos)))

    def quota(self) -> dict[str, QuotaConfig]:
        answer = _present(self.call(Call("GET_QUOTA")).get_quota)
        return {config.role: config for config in answer.status.configs}

    def update_quota(self, configs: Iterable[QuotaConfig], *, force: bool = False) -> None:
        """Replace the quota of these roles, all or none. An empty config removes a role's.

        `force` allows guarantees beyond the cluster's size, and limits below what is consumed.
        """
        self.call(Call("UPDATE_QUOTA", update_quota=Call.UpdateQuota(force, tuple(configs))))

    def update_roles(
        self,
        configs: Iterable[QuotaConfig] = (),
        weights: Mapping[str, float | None] | None = None,
        *,
        expected: Iterable[QuotaConfig] = (),
        force: bool = False,
        check_only: bool = False,
    ) -> None:
        """Replace quotas, with any policies, and weights: all or none. None removes a weight.

        `expected` has configs as `quota` returned them. If one has changed since, the call is
        refused with the status 409. `force` also allows names that the master does not know yet.
        """
        weights = weights or {}
        infos = tuple(mesos.WeightInfo(w, role) for role, w in weights.items() if w is not None)
        unweighted = tuple(role for role, weight in weights.items() if weight is None)
        body = Call.UpdateRoles(
            force, tuple(configs), infos, unweighted, tuple(expected), check_only
        )
        self.call(Call("UPDATE_ROLES", update_roles=body))

    # Reservations and volumes

    def reserve(self, agent_id: mesos.AgentID, resources: Iterable[mesos.Resource]) -> None:
        """Reserve resources. Give them as they will be, each with its new reservation."""
        body = Call.ReserveResources(agent_id, resources=tuple(resources))
        self.call(Call("RESERVE_RESOURCES", reserve_resources=body))

    def unreserve(self, agent_id: mesos.AgentID, resources: Iterable[mesos.Resource]) -> None:
        body = Call.UnreserveResources(agent_id, tuple(resources))
        self.call(Call("UNRESERVE_RESOURCES", unreserve_resources=body))

    def create_volumes(self, agent_id: mesos.AgentID, volumes: Iterable[mesos.Resource]) -> None:
        body = Call.CreateVolumes(agent_id, tuple(volumes))
        self.call(Call("CREATE_VOLUMES", create_volumes=body))

    def destroy_volumes(self, agent_id: mesos.AgentID, volumes: Iterable[mesos.Resource]) -> None:
        """Destroy volumes, and delete their data. The disk stays reserved."""
        body = Call.DestroyVolumes(agent_id, tuple(volumes))
        self.call(Call("DESTROY_VOLUMES", destroy_volumes=body))

    def grow_volume(self, agent_id: mesos.AgentID, volume: mesos.Resource, *, to: float) -> None:
        """Grow a volume `to` this many MB. The extra disk must have the volume's reservation."""
        body = Call.GrowVolume(volume, agent_id, target=_sized(volume, to))
        self.call(Call("GROW_VOLUME", grow_volume=body))

    def shrink_volume(self, agent_id: mesos.AgentID, volume: mesos.Resource, *, to: float) -> None:
        """Shrink a volume `to` this many MB. The freed disk stays reserved."""
        body = Call.ShrinkVolume(volume, agent_id, target=_sized(volume, to))
        self.call(Call("SHRINK_VOLUME", shrink_volume=body))

    # Maintenance

    def maintenance_schedule(self) -> maintenance.Schedule:
        answer = self.call(Call("GET_MAINTENANCE_SCHEDULE")).get_maintenance_schedule
        return _present(answer).schedule

    def maintenance_status(self) -> maintenance.ClusterStatus:
        return _present(self.call(Call("GET_MAINTENANCE_STATUS")).get_maintenance_status).status

    def update_maintenance_schedule(self, schedule: maintenance.Schedule) -> None:
        """Replace the whole schedule."""
        body = Call.UpdateMaintenanceSchedule(schedule)
        self.call(Call("UPDATE_MAINTENANCE_SCHEDULE", update_maintenance_schedule=body))

    def start_maintenance(self, machines: Iterable[mesos.MachineID]) -> None:
        """Take scheduled machines down, which shuts down their agents."""
        body = Call.StartMaintenance(tuple(machines))
        self.call(Call("START_MAINTENANCE", start_maintenance=body))

    def stop_maintenance(self, machines: Iterable[mesos.MachineID]) -> None:
        body = Call.StopMaintenance(tuple(machines))
        self.call(Call("STOP_MAINTENANCE", stop_maintenance=body))

    def drain_agent(
        self,
        agent_id: mesos.AgentID,
        *,
        deadline_seconds: float | None = None,
        max_grace_seconds: float | None = None,
        mark_gone: bool = False,
        reason: str | None = None,
    ) -> None:
        """Deactivate an agent and kill its tasks: at once, or after notice and a deadline."""
        grace = deadline = None
        if deadline_seconds is not None:
            deadline = mesos.DurationInfo(nanoseconds(deadline_seconds))
        if max_grace_seconds is not None:
            grace = Duration(*divmod(nanoseconds(max_grace_seconds), 10**9))
        body = Call.DrainAgent(agent_id, grace, mark_gone, deadline, reason)
        self.call(Call("DRAIN_AGENT", drain_agent=body))

    def deactivate_agent(self, agent_id: mesos.AgentID, *, reason: str | None = None) -> None:
        """Stop offering an agent. Its tasks run on."""
        self.call(Call("DEACTIVATE_AGENT", deactivate_agent=Call.DeactivateAgent(agent_id, reason)))

    def reactivate_agent(self, agent_id: mesos.AgentID) -> None:
        self.call(Call("REACTIVATE_AGENT", reactivate_agent=Call.ReactivateAgent(agent_id)))

    def mark_agent_gone(self, agent_id: mesos.AgentID) -> None:
        """Declare that an agent will never return. Its id is refused from then on."""
        self.call(Call("MARK_AGENT_GONE", mark_agent_gone=Call.MarkAgentGone(agent_id)))


def _present(body: _Body | None) -> _Body:
    if body is None:
        raise Unreachable("the server's answer is not a master's")
    return body


def _sized(volume: mesos.Resource, megabytes: float) -> mesos.Resource:
    return replace(volume, scalar=mesos.Value.Scalar(megabytes))


def post_to_agent(
    operator: Operator, agent_id: str, path: str, body: bytes, timeout: float
) -> bytes:
    """Send JSON to an agent's endpoint through the master's tunnel, and return the answer's body.

    It is for the command line, and is no method because it is not part of the public interface.
    """
    return operator._transport.post(f"/agents/{quoted(agent_id)}{path}", body, timeout)
