"""Acting on what an agent says is wrong with its machine."""

from runrig._internal.base.logs import Logger
from runrig._internal.master.core.cluster import Cluster
from runrig._internal.master.core.records import Agent
from runrig._internal.net.link import messages
from runrig._internal.resources import NOTHING, Resources
from runrig._internal.resources.conversions import Conversion

NOT_UPGRADED = messages.Condition(
    "it runs an earlier release, and takes no job until it is upgraded"
)
_MOST_CHARACTERS = 500
_MOST_GPUS = 256

_log = Logger(__name__)


def report(cluster: Cluster, agent: Agent, condition: messages.Condition) -> None:
    """A problem keeps only the job queue away. An outage keeps every framework away."""
    problem, outage = (
        text[:_MOST_CHARACTERS] if text else None for text in (condition.problem, condition.outage)
    )
    failed_gpus = tuple(text[:_MOST_CHARACTERS] for text in condition.failed_gpus[:_MOST_GPUS])
    earlier, agent.condition = agent.problem, messages.Condition(problem, outage, failed_gpus)
    if failed_gpus or agent.failed_gpus_held:
        cluster.with_failed_gpus[agent] = None
    if bool(earlier) == bool(agent.problem):
        return
    if agent.problem:
        _log.warning("Agent {agent_id} takes no new job: {!r}", agent.problem, agent_id=agent.id)
    else:
        _log.info("Agent {agent_id} takes jobs again", agent_id=agent.id)
    for offer in [
        offer for offer in agent.ledger.offers if offer.framework_role.preferences.runs_jobs
    ]:
        cluster.rescind(offer)
    cluster.allocator.set_takes_jobs(agent.ledger, agent.problem is None)


def hold_back_failed_gpus(cluster: Cluster) -> None:
    """Take one GPU out of an agent's total for each that has failed, and put it back afterwards.

    Call before offers are made. A GPU that a task still holds is taken once that has ended.
    """
    for agent in list(cluster.with_failed_gpus):
        if cluster.agents.get(agent.id) is not agent or _has_held_back(cluster, agent):
            del cluster.with_failed_gpus[agent]


def _has_held_back(cluster: Cluster, agent: Agent) -> bool:
    ledger, held = agent.ledger, agent.failed_gpus_held
    missing = 1000 * len(agent.condition.failed_gpus) - held.scalars.get("gpus", 0)
    if missing < 0:
        agent.failed_gpus_held -= (healed := _gpus_of(held, -missing))
        cluster.allocator.convert(ledger, Conversion(NOTHING, healed))
    elif missing:
        for offer in [offer for offer in ledger.offers if "gpus" in offer.resources.scalars]:
            cluster.rescind(offer)
        if failed := _gpus_of(ledger.available, missing):
            agent.failed_gpus_held += failed
            cluster.allocator.convert(ledger, Conversion(failed, NOTHING))
        return failed.scalars.get("gpus", 0) == missing or "gpus" not in ledger.total.scalars
    return True


def _gpus_of(resources: Resources, most: int) -> Resources:
    """Up to so many thousandths, the unreserved first."""
    taken = {}
    for kind in sorted(resources, key=lambda kind: bool(kind.role)):
        if kind.name == "gpus" and (amount := min(most, resources.amount(kind))):
            taken[kind], most = amount, most - amount
    return Resources(taken)
