"""Repair of the indentation of a topology matrix that was pasted verbatim into a fleet file.

A fleet file describes GPU nodes in YAML. The matrix is the output of a tool such as `nvidia-smi topo -m`.
"""

import re

_TOPOLOGY_KEY_PATTERN = re.compile(r"( *(?:- +)?)topology: *\|[-+]? *(?:#.*)?")
_NODE_KEY_PATTERN = re.compile(r"\s*(- +)?(name|count|gpus|link|network|host_?[mM]emory|all_?[rR]educes):")
_TOOL_OUTPUT_PATTERN = re.compile(
    r" *(\t|(GPU|NIC) ?\d|mlx|(NIC )?Legend:|\w+#? += |[\dA-Fa-f]{4}:\w\w:|[A-Z -]+ TABLE:|===)"
    r"|[^#]*[$#>] *(sudo )?\w+-smi\b"  # a shell prompt and the command
)


def reindent_topology_blocks(text: str) -> str:
    """Give all lines of each `topology: |` block the same indentation.

    The header of a pasted matrix starts with a tab or is indented more than its rows. Both are invalid YAML.
    """
    if "topology:" not in text:
        return text
    lines, key_column = text.split("\n"), None
    for line_index, line in enumerate(lines):
        if key_column is not None and _is_in_topology_block(line, key_column):
            lines[line_index] = " " * (key_column + 2) + line.strip()
            continue
        key_column = None
        if match := _TOPOLOGY_KEY_PATTERN.fullmatch(line):
            key_column = len(match[1])
    return "\n".join(lines)


def _is_in_topology_block(line: str, key_column: int) -> bool:
    """Return whether `line` continues the block whose key is at `key_column`. A fleet file key never does."""
    if _NODE_KEY_PATTERN.match(line):
        return False
    return line[: key_column + 1].strip() == "" or _TOOL_OUTPUT_PATTERN.match(line) is not None
