"""Converts a pydantic model to a structural OpenAPI schema, the subset that a CRD accepts."""


def build_structural_schema(model, *, include_defaults):
    """With `include_defaults`, the API server applies each field's default, so CEL rules can rely on it."""
    json_schema = model.model_json_schema()
    return _convert_schema(json_schema, json_schema.get("$defs", {}), include_defaults)


def _convert_schema(schema, definitions, include_defaults):
    schema = _inline_references(schema, definitions)
    for key in ("title", "$defs"):
        schema.pop(key, None)
    if "const" in schema:
        schema["enum"] = [schema.pop("const")]
    for exclusive_key, bound_key in (("exclusiveMinimum", "minimum"), ("exclusiveMaximum", "maximum")):
        if exclusive_key in schema:  # a boolean in OpenAPI 3.0
            schema[bound_key], schema[exclusive_key] = schema[exclusive_key], True
    default = schema.pop("default", None)
    if "properties" in schema:
        schema.pop("additionalProperties", None)  # the API server prunes unknown keys; kubectl rejects them
        schema["properties"] = {
            name: _convert_schema(field, definitions, include_defaults)
            for name, field in schema["properties"].items()
        }
        if include_defaults and default is not None:
            # The API server validates a default against the CEL rules without applying nested defaults.
            fields = schema["properties"].items()
            schema["default"] = {name: field["default"] for name, field in fields if "default" in field}
    elif include_defaults and default not in (None, [], {}):
        schema["default"] = default
    for key in ("items", "additionalProperties"):
        if key in schema:
            schema[key] = _convert_schema(schema[key], definitions, include_defaults)
    return schema


def _inline_references(schema, definitions):
    """Return a copy of `schema` with `$ref` resolved, and with `anyOf: [X, null]` replaced by X."""
    keywords = {key: value for key, value in schema.items() if key not in ("$ref", "anyOf")}
    if "$ref" in schema:
        return _inline_references(definitions[schema["$ref"].rpartition("/")[2]], definitions) | keywords
    if "anyOf" in schema:
        (non_null_schema,) = (option for option in schema["anyOf"] if option != {"type": "null"})
        return _inline_references(non_null_schema, definitions) | keywords
    return keywords
