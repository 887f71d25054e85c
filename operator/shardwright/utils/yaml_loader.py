"""A YAML loader that builds values directly from libyaml's events, with limits on nesting and aliases.

It bypasses PyYAML's composer, which rejects a redefined anchor although the YAML specification allows one,
and whose node graph takes about 2.5 times the CPU time and 3 times the memory on a list of 1,000 GPUNode
custom resources. PyYAML also sets no limits, silently keeps the last of two duplicate keys, and crashes on
some tags.
"""

import re
from collections.abc import Iterator
from typing import Any

from yaml import (
    AliasEvent,
    CSafeLoader,
    DocumentStartEvent,
    MappingEndEvent,
    MarkedYAMLError,
    ScalarEvent,
    ScalarNode,
    SequenceEndEvent,
    SequenceStartEvent,
)

_TAG_PREFIX = "tag:yaml.org,2002:"
# Timestamps are not listed, so they load as strings.
_NON_STRING_TAGS = {f"{_TAG_PREFIX}{name}" for name in ("null", "bool", "int", "float")}
# YAML 1.1 resolves the node name 010, the device ID 0x74a1 and the PCI address 0000:01:00.0 as numbers.
_NUMBER_LIKE_STRING_PATTERN = re.compile(r"0[\dbx]|.*:")
_MERGE_KEY = "<<"


class BoundedLoader:
    """Loads one YAML stream. An alias resolves to the same object as its anchor, not to a copy."""

    def __init__(self, text: str, max_depth: int, max_aliased_values: int) -> None:
        self._parser: Any = CSafeLoader(text)
        self._get_event = self._parser.get_event
        self._max_depth = max_depth
        self._max_aliased_values = max_aliased_values
        self._plain_scalar_cache: dict[str, Any] = {}
        self._anchors: dict[str, tuple[Any, int]] = {}  # each anchor's value, and its expanded value count
        self._value_count = self._aliased_value_count = 0

    def iter_documents(self) -> Iterator[Any]:
        while event := self._get_event():
            if type(event) is DocumentStartEvent:
                yield self._load_value(self._get_event(), depth=0)

    def _load_value(self, event: Any, depth: int) -> Any:
        event_type, initial_value_count = type(event), self._value_count
        if event_type is AliasEvent:
            return self._resolve_alias(event)
        self._value_count += 1
        if event.tag and event.tag != f"{_TAG_PREFIX}str":
            raise _build_error(event, "unsupported tag; only !!str is allowed")
        if event_type is ScalarEvent:
            value = self._load_plain_scalar(event) if event.implicit[0] else event.value
        elif depth == self._max_depth:
            raise _build_error(event, f"nested deeper than the limit of {self._max_depth} levels")
        elif event_type is SequenceStartEvent:
            value = self._load_sequence(depth + 1)
        else:
            value = self._load_mapping(depth + 1)
        if event.anchor:
            self._anchors[event.anchor] = value, self._value_count - initial_value_count
        return value

    def _load_plain_scalar(self, event: Any) -> Any:
        text = event.value
        if text not in self._plain_scalar_cache:
            tag = self._parser.resolve(ScalarNode, text, event.implicit)
            if tag not in _NON_STRING_TAGS or _NUMBER_LIKE_STRING_PATTERN.match(text):
                self._plain_scalar_cache[text] = text
            else:
                try:
                    self._plain_scalar_cache[text] = self._parser.construct_document(ScalarNode(tag, text))
                except ValueError:
                    raise _build_error(event, f"{text[:40]} cannot be parsed as a number") from None
        return self._plain_scalar_cache[text]

    def _load_sequence(self, depth: int) -> list[Any]:
        items = []
        while type(event := self._get_event()) is not SequenceEndEvent:
            items.append(self._load_value(event, depth))
        return items

    def _load_mapping(self, depth: int) -> dict[str, Any]:
        mapping, merge_event = {}, None
        while type(event := self._get_event()) is not MappingEndEvent:
            # A key such as `1` or `on` is a string as written.
            if type(event) is ScalarEvent and not event.anchor:
                key = event.value
            else:
                key = self._load_value(event, depth)
            if type(key) is not str:
                raise _build_error(event, "a key must be a string; if {{ }} is a template, render it first")
            if key in mapping:
                raise _build_error(event, f"duplicate key {key!r}")
            if key == _MERGE_KEY:
                merge_event = event
            mapping[key] = self._load_value(self._get_event(), depth)
        return _apply_merge_key(mapping, merge_event) if merge_event else mapping

    def _resolve_alias(self, event: Any) -> Any:
        if event.anchor not in self._anchors:
            raise _build_error(event, f"the alias *{event.anchor} is undefined or recursive")
        value, value_count = self._anchors[event.anchor]
        self._value_count += value_count
        self._aliased_value_count += value_count
        if self._aliased_value_count > self._max_aliased_values:
            raise _build_error(event, f"aliases expand past the limit of {self._max_aliased_values:,} values")
        return value


def _apply_merge_key(mapping: dict[str, Any], event: Any) -> dict[str, Any]:
    """Expand `<<`. The keys of `mapping` take precedence, then those of the earlier merged mappings."""
    merge_value = mapping.pop(_MERGE_KEY)
    bases = merge_value if isinstance(merge_value, list) else [merge_value]
    if not all(isinstance(base, dict) for base in bases):
        raise _build_error(event, f"the value of {_MERGE_KEY} must be a mapping or a list of mappings")
    return {key: value for source in (*reversed(bases), mapping) for key, value in source.items()}


def _build_error(event: Any, problem: str) -> MarkedYAMLError:
    return MarkedYAMLError(problem=problem, problem_mark=event.start_mark)
