"""Parses the manual's pages into commands and fenced examples."""

import re
import textwrap
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parents[2]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")])
FENCE_PATTERN = re.compile(r"^ *```(?P<language>[^\n`]*)\n(?P<block>.*?)^ *```$", re.MULTILINE | re.DOTALL)
SHELL = "sh"

_CODE_PATTERN = re.compile(rf"{FENCE_PATTERN.pattern}|`(?P<span>[^`]+)`", FENCE_PATTERN.flags)
_PROGRAMS = "shardwright|kubectl|helm|make|pip|uv|python3?|pytest|bash|curl|docker|git|vllm|[a-z]+-smi"
_COMMAND_PATTERN = re.compile(rf"(\w+=\S+ )*(\.venv/bin/)?({_PROGRAMS}) ")
_SUBCOMMAND_PATTERN = re.compile(r"(plan|check|explain|replan|bench) [A-Z]{2}")  # such as `explain NAME`
_THIRD_PARTY_NAME_PATTERN = re.compile(r"(bash|docker|git|vllm)( -?[a-z]+)+")  # such as `vllm serve`


class Example(NamedTuple):
    page: str  # relative to the repository root
    language: str
    text: str
    expected_output: str = ""  # the lines that follow a command in a `console` block


def get_page_name(page):
    return page.relative_to(ROOT).as_posix()


def parse_examples(markdown, page_name=""):
    """Yield each fenced block and each inline command. A shell block yields one example per command."""
    previous_command = ""
    for match in _CODE_PATTERN.finditer(markdown):
        if match["span"]:
            span = " ".join(match["span"].split()).replace("\\|", "|")
            if span.startswith("... "):  # further options of the previous command
                yield Example(page_name, SHELL, previous_command + span.removeprefix("..."))
            elif _SUBCOMMAND_PATTERN.match(span):
                yield Example(page_name, SHELL, f"shardwright {span}")
            elif _COMMAND_PATTERN.match(span) and not _THIRD_PARTY_NAME_PATTERN.fullmatch(span):
                yield Example(page_name, SHELL, previous_command := span)
        elif match["language"] in (SHELL, "console"):
            for command, output in _parse_shell_block(textwrap.dedent(match["block"])):
                yield Example(page_name, SHELL, command, output)
        else:
            yield Example(page_name, match["language"], textwrap.dedent(match["block"]))


def _parse_shell_block(block):
    """Return (command, expected output) pairs, with continuations joined and comments removed."""
    block = re.sub(r" *\\\n *", " ", block)
    if block.startswith("$ "):
        entries = [entry.partition("\n")[::2] for entry in re.split(r"^\$ ", block, flags=re.MULTILINE)[1:]]
    else:
        entries = [(line, "") for line in block.splitlines() if line and not line.startswith("#")]
    return [(re.sub(r" +# .*", "", command), output) for command, output in entries]


def read_prose(page):
    """Return the text of `page` without its fenced blocks."""
    return FENCE_PATTERN.sub("", page.read_text())


def list_anchors(page):
    """Return the anchors that GitHub generates for the headings of `page`."""
    headings = re.findall(r"^#+ (.+)$", read_prose(page), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading).lower().replace(" ", "-") for heading in headings}


EXAMPLES = [example for page in PAGES for example in parse_examples(page.read_text(), get_page_name(page))]
