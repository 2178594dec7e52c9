"""`runrig simulate --faults`: many seeded runs of the fault simulator, on all cores."""

import logging
import os
import signal
import time
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from multiprocessing import Pool

from runrig._internal.cli.arguments import CommandError
from runrig._internal.cli.output import note, print_json
from runrig._internal.cli.servers import startup
from runrig._internal.flags import flag
from runrig._internal.flags.catalog import Catalog
from runrig._internal.flags.fields import flags_of
from runrig._internal.flags.parsers import BOOLEAN, integer
from runrig._internal.simulation.faults.run import RunResult, run

_DESCRIPTION = (
    "Drive the master's, the agent's and the job queue's cores through crashes, partitions and"
    " failing disks on a virtual clock, then heal all and check that nothing was lost."
    " A violation exits with 1, and names the seed that replays it."
)


@dataclass(frozen=True, kw_only=True)
class FaultOptions:
    """The flags of --faults."""

    faults: bool = flag(True, BOOLEAN, "Run the fault simulator, and replay no trace.")
    seed: int = flag(0, integer(), "The first run's seed; each later run takes the next.")
    runs: int = flag(1, integer(1, 10**7), "How many runs.")
    story: bool = flag(False, BOOLEAN, "Print what happens in each run, event by event.")
    json: bool = flag(False, BOOLEAN, "Print one JSON document in place of the summary.")


def main(arguments: list[str]) -> int:
    catalog = Catalog(flags_of(FaultOptions), {})
    startup.exit_on_help_or_version("simulate --faults", _DESCRIPTION, catalog, arguments)
    options = FaultOptions(**catalog.resolve(catalog.from_command_line(arguments))[0])
    if options.story and options.json:
        raise CommandError("give --story or --json, not both")
    logging.disable()  # The cores would report every fault that they survive.
    began, runs, tasks = time.monotonic(), 0, 0
    faults: Counter[str] = Counter()
    for result in _results(options):
        runs, tasks, faults = runs + 1, tasks + result.tasks, faults + result.faults
        if result.violation:
            break
        if runs % max(20, options.runs // 10) == 0:
            note(f"{runs:,} of {options.runs:,} runs in {time.monotonic() - began:.0f}s")
    if options.json:
        violation = {"seed": result.seed, "text": result.violation} if result.violation else None
        print_json({"runs": runs, "tasks": tasks, "faults": faults, "violation": violation})
    elif result.violation:
        print(f"Violation with seed {result.seed}: {result.violation}")
        print(f"Replay it: runrig simulate --faults --seed {result.seed} --story")
    else:
        print(f"No violation in {runs:,} runs, with {tasks:,} tasks and {faults.total():,} faults")
    return 1 if result.violation else 0


def _results(options: FaultOptions) -> Iterator[RunResult]:
    """Yield each seed's result, in order."""
    seeds = range(options.seed, options.seed + options.runs)
    workers = min(options.runs, len(os.sched_getaffinity(0)))
    if options.story or workers == 1:
        yield from (run(seed, print if options.story else None) for seed in seeds)
        return
    with Pool(workers, _set_up_worker) as pool:
        yield from pool.imap(run, seeds)


def _set_up_worker() -> None:
    logging.disable()
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent ends them.
