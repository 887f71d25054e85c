"""Reading of user-supplied YAML and JSON files within the documented limits, and writing of YAML.

PyYAML is imported inside the functions, so that commands that read no YAML start faster.
"""

import gc
import json
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from shardwright.errors import InputError
from shardwright.utils.units import MIB, format_bytes

MAX_FILE_BYTES = 128 * MIB  # `kubectl get gpunodes -o yaml` for 10,000 nodes is about half of this
MAX_NESTING_DEPTH = 64
MAX_ALIASED_VALUES = 2_000_000

_ANSI_ESCAPE_PATTERN = re.compile(r"\x1b\[[0-9;]*[A-Za-z]")
# JSON escapes a character above U+FFFF as a surrogate pair, the only JSON syntax that libyaml rejects.
_SURROGATE_PAIR_PATTERN = re.compile(r"\\ud[89ab][0-9a-f]{2}\\ud[c-f][0-9a-f]{2}", re.IGNORECASE)
# Plain scalars that PyYAML resolves as strings, but kubectl as booleans or numbers.
_KUBECTL_NON_STRING_PATTERN = re.compile(
    r"(?:[ynYN]|[-+]?(?:0[oO][0-7_]+|(?:\d[\d_]*\.?\d*|\.\d+)(?:[eE][-+]?\d+)?))$"
)
# By prefix of libyaml's error message.
_SYNTAX_ERROR_HINTS = {
    "mapping values are not allowed": "check the indentation, and that a space follows each colon above",
    "did not find expected key": "check the indentation",
    "did not find expected '-'": "check the indentation",
    "did not find expected ','": "check that each bracket above is closed",
    "found unexpected end of stream": "check that each quote above is closed",
}


def read_text_file(path: Path) -> str:
    """Return the normalized text of a UTF-8 file. As in kubectl, the path `-` means standard input."""
    file_name = "/dev/stdin" if str(path) == "-" else os.path.expanduser(path)  # noqa: PTH111
    try:
        with Path(file_name).open("rb") as file:
            content = file.read(MAX_FILE_BYTES + 1)
        if len(content) > MAX_FILE_BYTES:
            raise InputError(f"{path}: larger than the limit of {format_bytes(MAX_FILE_BYTES)}")
        return normalize_text(content.decode())
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from None
    except UnicodeDecodeError as error:
        line_number = content.count(b"\n", 0, error.start) + 1
        raise InputError(f"{path}: line {line_number} is not UTF-8 text; save the file as UTF-8") from None


def normalize_text(text: str) -> str:
    """Remove byte order marks and ANSI escapes, and normalize non-breaking spaces and line endings."""
    text = text.replace("\ufeff", "").replace("\u00a0", " ").replace("\r\n", "\n").replace("\r", "\n")
    return _ANSI_ESCAPE_PATTERN.sub("", text)


def read_documents(path: Path) -> list[Any]:
    return parse_documents(read_text_file(path), str(path))


@contextmanager
def pause_garbage_collection() -> Iterator[None]:
    """Disable the cyclic collector, which would rescan a large document as it grows and free nothing."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def parse_documents(text: str, source: str) -> list[Any]:
    """Return every non-empty document of a YAML or JSON stream. `source` prefixes error messages."""
    import yaml

    from shardwright.utils.yaml_loader import BoundedLoader

    text = _SURROGATE_PAIR_PATTERN.sub(lambda match: json.loads(f'"{match[0]}"'), text)
    try:
        loader = BoundedLoader(text, MAX_NESTING_DEPTH, MAX_ALIASED_VALUES)
        return [document for document in loader.iter_documents() if document is not None]
    except yaml.MarkedYAMLError as error:
        raise InputError(f"{source}: {_format_syntax_error(error, text)}") from None
    except yaml.reader.ReaderError as error:
        line_number = text.encode().count(b"\n", 0, error.position) + 1
        problem = f"line {line_number} contains the control character {chr(error.character)!r}"
        raise InputError(f"{source}: {problem}; save the file as plain UTF-8") from None


def dump_yaml(*documents: Any) -> str:
    """Serialize `documents` as a YAML stream in which kubectl reads every string as a string."""
    import yaml

    class QuotingDumper(yaml.CSafeDumper):
        pass

    # PyYAML quotes a string that an implicit resolver would give another tag.
    QuotingDumper.add_implicit_resolver("non-string", _KUBECTL_NON_STRING_PATTERN, None)
    return yaml.dump_all(documents, Dumper=QuotingDumper, sort_keys=False, allow_unicode=True)


def _format_syntax_error(error: Any, text: str) -> str:
    line_index = error.problem_mark.line
    line = "".join(text.split("\n", line_index + 1)[line_index : line_index + 1])
    indentation = line[: len(line) - len(line.lstrip())]
    if "\t" in indentation:
        return f"line {line_index + 1} is indented with a tab; YAML allows only spaces"
    if line.lstrip().startswith("```"):
        return f"line {line_index + 1} is a Markdown fence; keep only the text between the fences"
    hints = [hint for prefix, hint in _SYNTAX_ERROR_HINTS.items() if error.problem.startswith(prefix)]
    return "; ".join([f"line {line_index + 1}: {error.problem}", *hints])
