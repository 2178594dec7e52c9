"""Acting on what an agent says is wrong with its machine.

A problem keeps only the job queue away, and an outage keeps every framework away. A failed GPU is
taken out of the agent's total.
"""

from runrig._internal.base.logs import Logger
from runrig._internal.master.core.state.agent_registry import AgentRegistry
from runrig._internal.master.core.state.context import Context
from runrig._internal.master.core.state.records import Agent
from runrig._internal.master.core.work.offers import Offers
from runrig._internal.master.core.work.operations import Operations
from runrig._internal.net.link import messages
from runrig._internal.resources import NOTHING, Resources, gpus
from runrig._internal.resources.conversions import Conversion
from runrig._internal.scheduling.allocator import Allocator

_MOST_CHARACTERS = 500
_MOST_GPUS = 256
_MOST_SPANS = 2**15  # As many as there can be among all ports.
_HEALTHY = messages.AgentCondition()

_log = Logger(__name__)


class Conditions:
    """Owns each agent's `condition` and `failed_gpus_held`."""

    def __init__(
        self,
        context: Context,
        allocator: Allocator,
        agents: AgentRegistry,
        offers: Offers,
        operations: Operations,
    ) -> None:
        self._context = context
        self._allocator = allocator
        self._agents = agents
        self._offers = offers
        self._operations = operations
        self._with_failed_gpus: dict[Agent, None] = {}  # Those whose total has yet to show it.

    def report(self, agent: Agent, condition: messages.AgentCondition) -> None:
        """Record the agent's condition. The caller must then update its openness."""
        if condition == agent.condition == _HEALTHY:
            return
        problem, outage = (
            text[:_MOST_CHARACTERS] if text else None
            for text in (condition.problem, condition.outage)
        )
        failed_gpus = tuple(text[:_MOST_CHARACTERS] for text in condition.failed_gpus[:_MOST_GPUS])
        earlier, agent.condition = (
            agent.problem,
            messages.AgentCondition(
                problem, outage, failed_gpus, condition.taken_ports[:_MOST_SPANS]
            ),
        )
        self._context.outbox.changes.agents[agent.id] = None
        if failed_gpus or agent.failed_gpus_held:
            self._with_failed_gpus[agent] = None
        if bool(earlier) == bool(agent.problem):
            return
        if why := agent.problem:
            _log.warning("Agent {agent_id} takes no new job: {!r}", why, agent_id=agent.id)
        else:
            _log.info("Agent {agent_id} takes jobs again", agent_id=agent.id)
        for offer in list(agent.ledger.offers):
            if offer.framework_role.preferences.runs_jobs:
                self._offers.rescind(offer)
        self._allocator.set_takes_jobs(agent.ledger, agent.problem is None)

    def replace_total(self, agent: Agent, total: Resources) -> None:
        """Give an agent on which nothing is held the total that it reports, failed GPUs and all."""
        self._operations.convert(agent, Conversion(agent.ledger.total, total))
        agent.ledger.gpu_models = gpus.models_of(agent.info)
        agent.failed_gpus_held = NOTHING

    def hold_back_failed_gpus(self) -> None:
        """Take a GPU out of an agent's total for each that has failed, until it has healed.

        Call before offers are made. A GPU that a task still holds is taken once that has ended.
        """
        for agent in list(self._with_failed_gpus):
            if self._agents.registered.get(agent.id) is not agent or self._hold_back(agent):
                del self._with_failed_gpus[agent]

    def _hold_back(self, agent: Agent) -> bool:
        """Hold back what can be now, and return whether that is all."""
        ledger, held = agent.ledger, agent.failed_gpus_held
        missing = 1000 * len(agent.condition.failed_gpus) - held.scalars.get("gpus", 0)
        if missing < 0:
            healed = _gpus_of(held, -missing)
            agent.failed_gpus_held -= healed
            self._operations.convert(agent, Conversion(NOTHING, healed))
        elif missing:
            for offer in [offer for offer in ledger.offers if "gpus" in offer.resources.scalars]:
                self._offers.rescind(offer)
            if failed := _gpus_of(ledger.available, missing):
                agent.failed_gpus_held += failed
                self._operations.convert(agent, Conversion(failed, NOTHING))
            return failed.scalars.get("gpus", 0) == missing or "gpus" not in ledger.total.scalars
        return True


def _gpus_of(resources: Resources, most: int) -> Resources:
    """Return up to `most` thousandths of the GPUs among the resources, the unreserved first."""
    taken = {}
    for kind in sorted(resources, key=lambda kind: bool(kind.role)):
        if kind.name == "gpus" and (amount := min(most, resources.amount(kind))):
            taken[kind], most = amount, most - amount
    return Resources(taken)
