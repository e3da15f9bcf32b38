"""Tells a token or a password from other text, by the patterns in secrets.txt."""

from __future__ import annotations

import functools
import os
import re
import sys
from collections.abc import Sequence

_SHORTEST_SOUGHT = 6  # The letters of a shorter one occur by chance.
# What a script has read from a file or a vault has no known name or form. But it is a long run of letters and digits.
_RANDOM = re.compile(r"(?<![A-Za-z0-9])(?=[A-Za-z]*\d)(?=\d*[A-Za-z])[A-Za-z0-9]{16}")


@functools.cache
def _patterns(kind: str) -> list[re.Pattern[str]]:
    with open(os.path.join(os.path.dirname(__file__), "secrets.txt"), encoding="utf-8") as file:
        lines = [line.rstrip("\n").partition(" ") for line in file]
    return [re.compile(pattern) for first, _, pattern in lines if first == kind]


def _is(kind: str, text: str) -> bool:
    return any(pattern.search(text) for pattern in _patterns(kind))


def names_secret(name: str, value: str, is_option: bool = False) -> bool:
    words = re.sub(r"[^A-Za-z0-9]+|(?<=[a-z])(?=[A-Z])", "_", name).strip("_").lower()
    if not value or not _is("name", words) or _is("harmless", words) or _is("plain", value):
        return False
    return (is_option or not _is("vague", words) or _is("unusual", value)) and not os.path.exists(value)


def named_in(words: Sequence[object]) -> set[str]:
    """The secrets among a command's words, or any other list in which a name comes before its value."""
    pairs = [(name, value) for name, value in zip(words, words[1:]) if isinstance(name, str) and isinstance(value, str)]
    pairs += [word.partition("=")[::2] for word in words if isinstance(word, str)]
    return {value for name, value in pairs if value[:1] != "-" and names_secret(name, value, name[:1] == "-")}


class Secrets:
    def __init__(self, first_environment: dict[str, str]) -> None:
        """A script may have taken a variable out of its environment since."""
        variables = [*first_environment.items(), *os.environ.items()]
        self._known = {value for name, value in variables if names_secret(name, value, is_option=True)}
        self._known |= named_in(sys.argv)

    def learn(self, words: Sequence[object]) -> None:
        self._known |= named_in(words)

    def are_in(self, text: str) -> bool:
        if text in self._known or any(len(known) >= _SHORTEST_SOUGHT and known in text for known in self._known):
            return True
        named = (match for kind in ("pair", "option") for each in _patterns(kind) for match in each.finditer(text))
        return bool(_is("value", text) or _RANDOM.search(text)) or any(names_secret(pair[1], pair[2]) for pair in named)
