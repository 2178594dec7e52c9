"""The filters by which a command chooses many jobs: --user, --role, --state, --name and --since."""

import argparse

from runrig._internal.cli.arguments import ArgumentParser, CommandError
from runrig._internal.jobs.client.selection import FILTERS, Selection, selection_of
from runrig._internal.jobs.client.specs import OptionError
from runrig._internal.jobs.constants import EVERY_USER


class _Once(argparse.Action):
    """Stores a value, and refuses a second: `--user ann --user bob` must not mean bob alone."""

    def __call__(
        self,
        parser: argparse.ArgumentParser,
        namespace: argparse.Namespace,
        values: object,
        option_string: str | None = None,
    ) -> None:
        if getattr(namespace, self.dest) is not None:
            parser.error(f"--{self.dest} is given twice")
        setattr(namespace, self.dest, values)


def add_filters(parser: ArgumentParser, *, changes: bool = True) -> None:
    """Add the filters to a command, which `changes` the jobs or only shows them."""
    group = parser.add_argument_group("filters, in place of JOB; a job must match all")
    whose = f"this user's jobs, or with '{EVERY_USER}' everyone's"
    group.add_argument(
        "-u", "--user", action=_Once, help=f"{whose}; default: yours" if changes else whose
    )
    group.add_argument("--role", action=_Once, help="jobs in this role, or in its sub-roles")
    group.add_argument(
        "--state", action="append", help="jobs in this state, or any of a list: failed,cancelled"
    )
    group.add_argument(
        "--name", action=_Once, metavar="GLOB", help="jobs whose name matches, such as 'fit-*'"
    )
    group.add_argument(
        "--since",
        action=_Once,
        metavar="TIME",
        help="jobs that were submitted, or ended, within this time or since this date",
    )


def given_filters(options: argparse.Namespace) -> Selection:
    """Return the selection that a parsed command line gives. It is empty without filters."""
    try:
        return selection_of({name: getattr(options, name) for name in FILTERS})
    except OptionError as error:
        raise CommandError(f"--{error.option}: {error.problem}") from None


def given_selection(options: argparse.Namespace) -> Selection | None:
    """Return the selection of a command that changes jobs, or None if it names them as JOB."""
    selection = given_filters(options)
    if selection and options.job:
        raise CommandError(
            "name jobs or give filters, but not both; a name is a filter with --name, and a"
            " pattern needs quotes, as in --name 'fit-*'"
        )
    if not (selection or options.job):
        raise CommandError("name jobs, or give a filter such as --state waiting or --name 'fit-*'")
    return selection or None


def no_match_text(selection: Selection, kind: str = "unfinished") -> str:
    """Say that a change found no job of this kind, and whose jobs it looked at."""
    owner = selection.get("owner")
    whose = "" if owner == EVERY_USER else f" of {owner or 'yours'}"
    return f"no {kind} job{whose} matches"
