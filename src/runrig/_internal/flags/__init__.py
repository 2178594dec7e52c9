"""Flags are the fields of frozen dataclasses, each made by `flag` with one of `parsers`."""

from runrig._internal.flags import parsers
from runrig._internal.flags.fields import flag, required_flag
from runrig._internal.flags.parsers import Parser

__all__ = ["Parser", "flag", "parsers", "required_flag"]
