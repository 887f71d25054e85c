"""Renders the API reference page from the CRDs."""

import json

_INTRODUCTION = """# API reference

Generated from `operator/shardwright/api/` by `make generate`. `kubectl explain smd.spec` shows the same
descriptions.
"""


def render_api_reference(crds):
    return "\n".join([_INTRODUCTION, *(line for crd in crds for line in _iter_kind_lines(crd["spec"]))])


def _iter_kind_lines(crd_spec):
    (version,) = crd_spec["versions"]
    schema = version["schema"]["openAPIV3Schema"]
    kind, api_version = crd_spec["names"]["kind"], f"{crd_spec['group']}/{version['name']}"
    yield f"## {kind}\n"
    yield f"{schema['description']}\n"
    short_names = "".join(f" Short name: `{name}`." for name in crd_spec["names"].get("shortNames", ()))
    yield f"`apiVersion: {api_version}`. Scope: {crd_spec['scope'].lower()}.{short_names}\n"
    for section in ("spec", "status"):
        yield f"### {kind} {section}\n"
        yield "| Field | Type | Default | Description |\n|---|---|---|---|"
        yield from _iter_field_rows(schema["properties"][section], "", {})
        yield ""
    if rule_lines := dict.fromkeys(_iter_rule_lines(schema, "")):
        yield f"### {kind} rules\n\nThe API server also enforces these CEL rules.\n"
        yield from rule_lines
        yield ""


def _iter_field_rows(schema, prefix, path_by_properties):
    """Yield a table row for each field, depth first. A repeated object type refers to its first use."""
    for name, field in schema["properties"].items():
        element = field.get("items", field)
        path = prefix + name
        default = "required" if name in schema.get("required", ()) else _format_default(field)
        row = f"| `{path}` | {_format_type(field)} | {default} | {field['description']}"
        if "properties" not in element:
            yield f"{row} |"
        elif (first_path := path_by_properties.setdefault(json.dumps(element["properties"]), path)) != path:
            yield f"{row} Same fields as `{first_path}`. |"
        else:
            yield f"{row} |"
            yield from _iter_field_rows(
                element, path + ("[]." if "items" in field else "."), path_by_properties
            )


def _format_default(field):
    if "default" not in field or "properties" in field:
        return ""
    return "`" + json.dumps(field["default"]).strip('"') + "`"


def _format_type(field):
    if "enum" in field:
        return ", ".join(f"`{value}`" for value in field["enum"])
    if "items" in field:
        return f"list of {_format_type(field['items'])}"
    if "additionalProperties" in field:
        return f"map of {_format_type(field['additionalProperties'])}"
    return field.get("type", "integer or string")


def _iter_rule_lines(schema, path):
    for rule in schema.get("x-kubernetes-validations", ()):
        yield f"- `{path.lstrip('.') or 'metadata.name'}`: {rule['message']}"
    for name, field in schema.get("properties", {}).items():
        yield from _iter_rule_lines(field, f"{path}.{name}")
    if "items" in schema:
        yield from _iter_rule_lines(schema["items"], f"{path}[]")
