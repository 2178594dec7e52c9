"""The servers' flags, and Mesos's ways of giving them.

A flag is a field of a frozen dataclass, made by `flag` with one of `parsers`. Start with `catalog`,
which turns what was given into values. `settings`, `etc` and `libprocess` read the sources, and
`mesos` lists the flags of Mesos that are ignored or refused.
"""

from runrig._internal.flags import parsers
from runrig._internal.flags.fields import flag, required_flag
from runrig._internal.flags.parsers import Parser

__all__ = ["Parser", "flag", "parsers", "required_flag"]
