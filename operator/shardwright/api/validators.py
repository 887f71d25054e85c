"""Constrained field types for Kubernetes names and paths, and CEL validation rules."""

from typing import Annotated, Any

from pydantic import AfterValidator, Field

from shardwright.utils.schema import Schema

_DNS_LABEL = "[a-z0-9]([-a-z0-9]*[a-z0-9])?"
DNS_SUBDOMAIN_PATTERN = rf"{_DNS_LABEL}(\.{_DNS_LABEL})*"
SERVICE_NAME_PATTERN = "^[a-z]([-a-z0-9]{0,61}[a-z0-9])?$"

_PARENT_SEGMENT_ERROR = "a path may not contain '..'"
NO_PARENT_SEGMENTS_RULE = ("!self.matches('(^|/)[.][.](/|$)')", _PARENT_SEGMENT_ERROR)


def build_cel_rules(*rules: tuple[str, str]) -> dict[str, Any]:
    """Return the `json_schema_extra` with which the API server enforces each (CEL expression, message)."""
    return {"x-kubernetes-validations": [{"rule": rule, "message": message} for rule, message in rules]}


def reject_parent_segments(path: str) -> str:
    """Return `path`, or raise ValueError if it has a `..` segment."""
    if ".." in path.split("/"):
        raise ValueError(_PARENT_SEGMENT_ERROR)
    return path


ObjectName = Annotated[str, Field(max_length=253, pattern=f"^{DNS_SUBDOMAIN_PATTERN}$")]
AbsolutePath = Annotated[
    str,
    Field(
        max_length=1024, pattern=r"^/[^\x00\n]*$", json_schema_extra=build_cel_rules(NO_PARENT_SEGMENTS_RULE)
    ),
    AfterValidator(reject_parent_segments),
]


class KeyRef(Schema):
    """A reference to one key of a Secret or ConfigMap."""

    name: ObjectName = Field(description="Name of the Secret or ConfigMap, in the deployment's namespace.")
    key: str = Field(max_length=253, pattern=r"^[-._a-zA-Z0-9]+$", description="Key in the object's data.")
