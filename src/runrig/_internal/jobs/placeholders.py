"""Filling `{index}`, `{item}` and a grid's keys into a command, and `{job}` and so on into a path.

A list of arguments gets the values themselves. A shell command gets references to variables that
hold them, so that the shell never reads a value as code. That needs to know where each stands:
inside single quotes, a here-document or arithmetic. `_Scanner` follows the shell's syntax so far.
"""

import functools
import posixpath
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

KEY = re.compile(r"[A-Za-z_][A-Za-z0-9_.-]*")
ALWAYS_ESCAPED = ("index", "item")  # `{{index}}` means the same in a job of one task.
PATH_KEYS = ("job", "name", "index", "attempt")

_PLACEHOLDER = rf"\{{\{{(?P<escaped>{KEY.pattern})\}}\}}|(?<!\$)\{{(?P<key>{KEY.pattern})\}}"
_IN_A_WORD = re.compile(_PLACEHOLDER)
_IN_A_PATH = re.compile(r"\{\{|\}\}|\{([^{}]*)\}")
_MOST_NESTED_DOCUMENTS = 20
_SHELLS = ("sh", "bash", "dash", "ash", "ksh", "mksh", "zsh")

_EXPANSIONS = r"\\.|\$\(\(|\$\(|\$\{(?!\{)|`"
_COMMANDS = (
    rf"""{_EXPANSIONS}|["'()\n]|(?<![^\s;&|(])#[^\n]*|<<<"""
    r"""|<<(?P<strip>-?)[ \t]*(?P<delimiter>(?:'[^'\n]*'|"[^"\n]*"|\\.|[^\s;&|<>()'"`\\])+)"""
    r"|(?<![^\s;&|(`])(?:case(?=\s+\S+\s+in\s)|esac(?![^\s;&|)`]))"
)
# By what the shell is inside of: the tokens that matter there, and the one that ends it.
_CONTEXTS = {
    name: (re.compile(f"{_PLACEHOLDER}|{tokens}", re.DOTALL), closing)
    for name, tokens, closing in (
        ("top", _COMMANDS, None),
        ("(", _COMMANDS, ")"),
        ("`", _COMMANDS, "`"),
        ("case", _COMMANDS, "esac"),
        ("'", "'", "'"),
        ('"', f'{_EXPANSIONS}|"', '"'),
        ("${", f"""{_EXPANSIONS}|["'}}]""", "}"),
        ('"${', f'{_EXPANSIONS}|["}}]', "}"),
        ("$((", rf"{_EXPANSIONS}|[()]", ")"),
        ("document", _EXPANSIONS, None),
    )
}


def fill_word(word: str, values: Mapping[str, str]) -> str:
    """Return one argument with its placeholders filled. An unknown one stays as it is."""
    return _IN_A_WORD.sub(lambda found: _replacement(found, values), word)


def keys_in(word: str) -> Iterator[str]:
    """Yield the keys of the placeholders in a word."""
    return (found["key"] for found in _IN_A_WORD.finditer(word) if found["key"])


def fill_path(pattern: str, values: Mapping[str, str]) -> str:
    """Return a path with its placeholders filled. Raises ValueError for one that has no value."""

    def replacement(found: re.Match[str]) -> str:
        if found[1] is None:
            return found[0][0]
        if found[1] not in values:
            known = ", ".join(f"{{{key}}}" for key in PATH_KEYS)
            raise ValueError(f"{found[0][:40]} is none of {known}; double a brace to keep it")
        return values[found[1]]

    return _IN_A_PATH.sub(replacement, pattern)


def script_position(words: Sequence[str]) -> int | None:
    """Return which word is the script, if the command is a shell with `-c`.

    A script that is one placeholder does not count, since its value can only be meant as code.
    """
    if posixpath.basename(words[0]) not in _SHELLS:
        return None
    position, has_script = 1, False
    while position < len(words) and (option := words[position]).startswith(("-", "+")):
        position += 1
        if option in ("-", "--"):
            break
        if option.startswith("--"):
            position += option in ("--rcfile", "--init-file")
        else:
            has_script |= "c" in option
            position += option.lower().count("o")  # Each takes a word, as in `-o pipefail`.
    if not has_script or position >= len(words) or _IN_A_WORD.fullmatch(words[position].strip()):
        return None
    return position


class ShellCommand(NamedTuple):
    """A shell command whose placeholders have become references to variables."""

    text: str
    variables: dict[str, str]  # The name of the variable for each key that it uses.
    in_arithmetic: frozenset[str]  # Keys whose values the shell evaluates, so they must be numbers.


@functools.lru_cache(256)
def shell_command(script: str, keys: tuple[str, ...]) -> ShellCommand:
    """Rewrite a shell command so that it takes the values of these keys from variables."""
    scanner = _Scanner(keys)
    text = scanner.scan(script, "top")
    return ShellCommand(text, scanner.used, frozenset(scanner.in_arithmetic))


def _replacement(found: re.Match[str], values: Mapping[str, str]) -> str:
    if found["escaped"] in values or found["escaped"] in ALWAYS_ESCAPED:
        return found[0][1:-1]
    return values.get(found["key"], found[0])


class _Scanner:
    """A rewriter of shell code, which tracks what each placeholder stands inside of."""

    def __init__(self, keys: tuple[str, ...]) -> None:
        self._names = {key: f"RUNRIG_VALUE_{position}" for position, key in enumerate(keys)}
        self.used: dict[str, str] = {}
        self.in_arithmetic: set[str] = set()
        self._depth = 0

    def scan(self, script: str, outermost: str) -> str:
        """Return the code with references for its placeholders. It starts inside `outermost`."""
        pieces: list[str] = []
        documents: list[tuple[int, re.Match[str]]] = []  # Those that begin on the next line.
        opened, position = [outermost], 0
        while token := _CONTEXTS[inside := opened[-1]][0].search(script, position):
            pieces += script[position : token.start()], token[0]
            position = token.end()
            if token["key"] or token["escaped"]:
                pieces[-1] = self._reference(token, inside)
            elif token[0] == _CONTEXTS[inside][1]:
                opened.pop()
            elif token.groupdict().get("delimiter"):
                documents.append((len(pieces) - 1, token))
            elif token[0] == "\n":
                for place, opening in documents:
                    pieces[place], body, position = self._document(script, position, opening)
                    pieces.append(body)
                documents.clear()
            else:
                opened += _opened_by(token[0], inside)
        return "".join([*pieces, script[position:]])

    def _reference(self, token: re.Match[str], inside: str) -> str:
        """Return the text that expands to a placeholder's value in this context."""
        if (name := self._names.get(token["key"])) is None:
            return _replacement(token, self._names)
        self.used[token["key"]] = name
        if inside == "$((":
            self.in_arithmetic.add(token["key"])
            return f"${{{name}}}"
        # Unlike "$NAME", this is one word with the exact value both inside and outside quotes.
        reference = f'${{{name}+"${name}"}}'
        return f"'{reference}'" if inside == "'" else reference

    def _document(self, script: str, start: int, opening: re.Match[str]) -> tuple[str, str, int]:
        """Rewrite a here-document. Return its operator, its lines, and its end in `script`."""
        delimiter = re.sub(r"""\\(.)|["']""", r"\1", opening["delimiter"])
        indent = r"\t*" if opening["strip"] else ""
        last = re.compile(f"^{indent}{re.escape(delimiter)}$\n?", re.M).search(script, start)
        stop, end = last.span() if last else (len(script), len(script))
        body = script[start:stop]
        if delimiter == opening["delimiter"]:
            return opening[0], self._scan_document(body) + script[stop:end], end
        if not any(key in self._names for key in keys_in(body)):
            return opening[0], self._scan_plain(body) + script[stop:end], end
        # A quoted one expands nothing, so it becomes one that does, with all else escaped.
        body = self._scan_plain(re.sub(r"[\\$`]", r"\\\g<0>", body))
        return f"<<{opening['strip']}RUNRIG_END_{start}", f"{body}RUNRIG_END_{start}\n", end

    def _scan_document(self, body: str) -> str:
        if self._depth == _MOST_NESTED_DOCUMENTS:
            raise ValueError(f"here-documents may be nested at most {self._depth} deep")
        self._depth += 1
        body = self.scan(body, "document")
        self._depth -= 1
        return body

    def _scan_plain(self, body: str) -> str:
        """Rewrite the placeholders in text that the shell takes literally."""
        return _IN_A_WORD.sub(lambda token: self._reference(token, "document"), body)


def _opened_by(token: str, inside: str) -> list[str]:
    """Return the contexts that this token opens."""
    if token == "$((":
        return ["$((", "$(("]  # One for each parenthesis that closes it.
    if token == "(":
        return [inside if inside == "$((" else "("]
    if token == "${":
        return ['"${' if inside in ('"', '"${', "document") else "${"]
    if token == "$(":
        return ["("]
    return [token] if token in ("'", '"', "`", "case") else []
