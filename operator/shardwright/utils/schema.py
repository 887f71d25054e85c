"""The pydantic base classes, and the conversion of validation errors to user-facing messages."""

import reprlib
from collections.abc import Iterable, Iterator
from difflib import get_close_matches
from typing import Any, Literal, get_args

from pydantic import BaseModel, ConfigDict, Field, ValidationError
from pydantic.alias_generators import to_camel
from pydantic.fields import FieldInfo
from pydantic_core import ErrorDetails

from shardwright.errors import InputError

# The source of a value: a measurement, a published specification, or an estimate.
Provenance = Literal["measured", "published", "modelled"]

_MAX_REPORTED_ERRORS = 10
# For a union-typed field, pydantic appends the name of the union member to the error's location.
_UNION_MEMBER_PREFIXES = ("literal[", "constrained-")


class Schema(BaseModel):
    """An immutable model that rejects unknown keys, accepts snake_case or camelCase, and writes camelCase."""

    model_config = ConfigDict(
        alias_generator=to_camel,
        validate_by_name=True,
        serialize_by_alias=True,
        extra="forbid",
        frozen=True,
        allow_inf_nan=False,
        defer_build=True,  # validators are built on first use, which shortens CLI startup
    )


class InformationalSchema(Schema):
    """Data that crosses image versions and does not determine what runs. Unknown keys are ignored."""

    model_config = ConfigDict(extra="ignore")


def added_field(default: Any, **kwargs: Any) -> Any:
    """Declare a field that is newer than version 1 of a stored format.

    The field is not serialized while it equals `default`, so that older readers accept the document.
    """
    return Field(default, exclude_if=lambda value: value == default, **kwargs)


def coerce_int_to_str(value: object) -> object:
    """A `BeforeValidator` for names that YAML parses as integers, as in `product: 4090`."""
    return str(value) if type(value) is int else value


def format_suggestion(name: str, known_names: Iterable[str]) -> str:
    """Return '; did you mean X?' for up to three `known_names` similar to `name`, or ''."""
    by_lowercase = {known.lower(): known for known in known_names}
    matches = get_close_matches(name.lower(), by_lowercase, n=3, cutoff=0.7)
    return f"; did you mean {' or '.join(by_lowercase[match] for match in matches)}?" if matches else ""


def validate_input[S: BaseModel](schema: type[S], data: Any, source: str) -> S:
    """Validate `data` against `schema`, or raise an InputError that names `source` and each invalid field."""
    try:
        return schema.model_validate(data)
    except ValidationError as validation_error:
        errors = validation_error.errors(include_url=False)
    messages = [_format_error(schema, error) for error in errors[:_MAX_REPORTED_ERRORS]]
    if len(errors) > len(messages):
        messages.append(f"and {len(errors) - len(messages):,} more")
    raise InputError("\n".join(f"{source}: {message}" for message in messages))


def _format_error(schema: type[BaseModel], error: ErrorDetails) -> str:
    location = [item for item in error["loc"] if not str(item).startswith(_UNION_MEMBER_PREFIXES)]
    path = "".join(f"[{item}]" if isinstance(item, int) else f".{item}" for item in location)
    path = path.removeprefix(".")
    if error["type"] == "extra_forbidden":
        key, parent = str(error["loc"][-1]), _get_nested_schema(schema, location[:-1])
        if "_" in key and to_camel(key) in _get_fields_by_alias(parent):
            return f"{path} is given twice, as {key} and as {to_camel(key)}"
        return f"unknown key {path}{_format_unknown_key_hint(parent, key)}"
    if error["type"] == "missing":
        return f"{path} is required"
    if error["input"] is None and path:
        return f"{path} has no value; set it or remove the key"
    if error["type"] == "value_error":
        problem = error["msg"].removeprefix("Value error, ")
    elif error["type"] == "model_type":
        problem = f"expected a mapping, got {reprlib.repr(error['input'])}"
    elif error["type"] == "string_type" and isinstance(error["input"], int | float):
        problem = f"expected a string, got {reprlib.repr(error['input'])}; put it in quotes"
    else:
        problem = f"{error['msg'].replace('valid tuple', 'list')}, got {reprlib.repr(error['input'])}"
    return f"{path}: {problem}" if path else problem


def _format_unknown_key_hint(parent: type[BaseModel], key: str) -> str:
    """Name the child of `parent` that has `key` (an indentation error), else similar keys, else all keys."""
    fields = _get_fields_by_alias(parent)
    children_with_key = [
        name
        for name, field in fields.items()
        if any(key in _get_fields_by_alias(child) for child in _iter_schemas(field.annotation))
    ]
    if children_with_key:
        return f"; it belongs under {' or '.join(children_with_key)}"
    return format_suggestion(key, fields) or f"; known keys: {', '.join(fields)}"


def _get_fields_by_alias(schema: type[BaseModel]) -> dict[str, FieldInfo]:
    return {field.alias or name: field for name, field in schema.model_fields.items()}


def _get_nested_schema(schema: type[BaseModel], location: list[int | str]) -> type[BaseModel]:
    for item in location:
        if field := _get_fields_by_alias(schema).get(str(item)) or schema.model_fields.get(str(item)):
            schema = next(_iter_schemas(field.annotation), schema)
    return schema


def _iter_schemas(annotation: Any) -> Iterator[type[BaseModel]]:
    """Yield each model class in a type annotation, including those inside unions and containers."""
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        yield annotation
    for argument in get_args(annotation):
        yield from _iter_schemas(argument)
