"""Splits a pasted shell command into words with `shlex`. Nothing is executed or expanded.

`shlex` does not report whether a word was quoted, and a quoted `;` or `$` is plain text. The unquoted syntax
is therefore replaced with markers before the text is split.
"""

import re
import shlex
from typing import NamedTuple

from shardwright.errors import InputError

# Lone high surrogates, which cannot occur in a decoded command-line argument.
_OPERATOR_MARKER, _EXPANSION_MARKER = "\ud800", "\ud801"

_WORD_START = r"(?<![^\s|&;])(?<!\\[ \t])"
_SHELL_SYNTAX_PATTERN = re.compile(
    rf"""
      (?P<comment> {_WORD_START} \#[^\n]* )
    | (?P<continuation> (?: \\ | {_WORD_START} [`^] ) [ \t]* (?:\n|\Z) )  # of sh, PowerShell or cmd
    | (?P<operator> [<>|&;] | {_WORD_START} (?: \d[<>] | ``` ) )
    | (?P<expansion> \$\([^()]*\) | \$[\w{{(] | ` )
    | (?P<typographic> {_WORD_START} [\u2013\u2014\u2018\u201c] )
    | (?P<double_quoted> "(?:\\.|[^"\\])*" )
    | (?P<literal> '[^']*' | \\. )
    """,
    re.DOTALL | re.VERBOSE,
)
_DOUBLE_QUOTED_EXPANSION_PATTERN = re.compile(r"(?<!\\)(\$[\w{(]|`)")


class ShellWord(NamedTuple):
    """One word of a shell command, with its quotes removed."""

    text: str
    is_operator: bool = False  # a pipe, a redirection, a command separator or a Markdown fence
    has_expansion: bool = False  # it contains a variable or a command substitution


def split_shell_words(command: str) -> list[ShellWord]:
    """Raises InputError for an unclosed quote, or a word that starts with a typographic dash or quote."""
    try:
        words = shlex.split(_SHELL_SYNTAX_PATTERN.sub(_mark_shell_syntax, command))
    except ValueError as error:
        raise InputError(str(error).lower()) from None
    return [
        ShellWord(word.replace(_EXPANSION_MARKER, ""), word == _OPERATOR_MARKER, _EXPANSION_MARKER in word)
        for word in words
    ]


def _mark_shell_syntax(token: re.Match[str]) -> str:
    match token.lastgroup:
        case "comment" | "continuation":
            return " "
        case "operator":
            return f" {_OPERATOR_MARKER} "
        case "expansion":
            return _EXPANSION_MARKER + shlex.quote(token[0])
        case "typographic":
            raise InputError(
                f"{token[0]} is a typographic dash or quote; replace it with the ASCII character"
            )
        case "double_quoted":
            marker = _EXPANSION_MARKER if _DOUBLE_QUOTED_EXPANSION_PATTERN.search(token[0]) else ""
            return marker + token[0].replace("\\\n", "")
        case _:
            return token[0]
