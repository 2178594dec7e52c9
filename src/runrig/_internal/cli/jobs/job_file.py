"""The TOML file of jobs that `submit -f` reads."""

from collections.abc import Callable
from pathlib import Path

from runrig._internal.cli.arguments import CommandError
from runrig._internal.cli.output import warn
from runrig._internal.cli.toml_file import TomlFile
from runrig._internal.jobs.client.queue import Document, QueueClient, UploadedArchive
from runrig._internal.jobs.client.specs import OptionError, Spec, spec_of
from runrig._internal.jobs.client.transport import OptionRefused
from runrig._internal.jobs.constants import MAX_JOBS_IN_A_SUBMISSION
from runrig._internal.jobs.options.table import JOBS, OPTIONS, keywords

_NAMES = [option.name for option in keywords()]
_KEYS = [*_NAMES, *(name.replace("_", "-") for name in _NAMES if "_" in name)]


class JobFile:
    """A file's jobs, with each mistake in them reported at its line.

    `overrides`, from the command line, add to a job's lists and replace its other options.
    """

    def __init__(self, path: str, overrides: Spec) -> None:
        self._file = TomlFile(Path(path))
        self._base = str(Path(path).parent)
        self._overrides = overrides
        self._file.table((), known=["jobs"])
        if not (names := self._file.table(("jobs",))):
            raise CommandError(f"{path} names no job; begin one with a line such as [jobs.sweep]")
        if len(names) > MAX_JOBS_IN_A_SUBMISSION:
            raise CommandError(
                f"{path} has {len(names):,} jobs, and the limit is {MAX_JOBS_IN_A_SUBMISSION:,};"
                " make one job of many tasks, with array, each or grid"
            )
        self._specs = {name: self._spec(name) for name in names}
        for spec in self._specs.values():
            for option, value in spec.items():
                if OPTIONS[option].type is JOBS:
                    spec[option] = [self._submitted_name(name) for name in value]

    def submit(
        self, queue: QueueClient, upload: Callable[[QueueClient, str], UploadedArchive]
    ) -> list[Document]:
        """Submit all of the jobs or none. A directory that several send is uploaded once."""
        uploads: dict[str, UploadedArchive] = {}
        for name, spec in self._specs.items():
            if directory := spec.get("send"):
                try:
                    uploads[directory] = uploads.get(directory) or upload(queue, directory)
                except OptionError as error:
                    raise self._mistake(name, "send", error.problem) from None
                spec["send"] = uploads[directory]
        try:
            return queue.submit([*self._specs.values()])
        except OptionRefused as error:
            name = [*self._specs][error.position]
            raise self._mistake(name, error.option, error.message) from None

    def _spec(self, name: str) -> Spec:
        table = self._file.table(("jobs", name), known=_KEYS)
        if not table.keys() & {"command", "script"}:
            problem = 'needs a line such as command = "echo hello" or script = "job.sh"'
            raise self._file.mistake(("jobs", name), problem)
        try:
            spec: Spec = {"name": name} | spec_of(table, self._base, warn=warn)
        except OptionError as error:
            raise self._mistake(name, error.option, error.problem) from None
        for option, value in self._overrides.items():
            if option in spec and OPTIONS[option].type.repeats:
                value = spec[option] | value if isinstance(value, dict) else spec[option] + value
            spec[option] = value
        return spec

    def _submitted_name(self, name: str) -> str:
        """Return the name under which a table's job is submitted. Any other name stays."""
        table, _, index = name.rpartition(".")
        if name not in self._specs and table in self._specs and index.isdecimal():
            return f"{self._specs[table]['name']}.{index}"
        return self._specs[name]["name"] if name in self._specs else name

    def _mistake(self, name: str, option: str, problem: str) -> CommandError:
        """Return an error that points at the option's line, or else at the job's."""
        keys = self._file.table(("jobs", name))
        written = [key for key in keys if key.replace("-", "_") == option.replace("-", "_")]
        return self._file.mistake(("jobs", name, *written[-1:]), problem)
