"""`spec.engine`: vLLM settings, and the pod fields that a user may set.

An engine is the vLLM server of one replica. Its image adds the launcher, which starts and supervises vLLM,
and Shardwright's vLLM plugin. A GPU product is a GPU model, such as H100 SXM.
"""

from typing import Annotated, Self

from pydantic import BeforeValidator, ConfigDict, Field, WithJsonSchema, field_validator, model_validator

from shardwright.api.kinds import GROUP
from shardwright.api.validators import AbsolutePath, KeyRef, ObjectName, build_cel_rules
from shardwright.fleet.types import Vendor
from shardwright.planner.schema.plan import Role
from shardwright.planner.schema.request import EngineSettings
from shardwright.utils.schema import Schema

_QUANTITY_PATTERN = r"^[0-9]+(\.[0-9]+)?([KMGTPE]i|[mkMGTPE]|[eE][0-9]{1,2})?$"
_ENV_VALUE_ERROR = "set at most one of value and valueFrom"
_ENV_SOURCE_ERROR = "set exactly one of secretKeyRef and configMapKeyRef"
_VOLUME_SOURCE_ERROR = "set exactly one of claimName, configMapName and secretName"
_RESERVED_KEY_ERROR = f"keys with the prefix {GROUP}/ are reserved for the operator"
_RESERVED_KEY_RULE = build_cel_rules((f"self.all(key, !key.startsWith('{GROUP}/'))", _RESERVED_KEY_ERROR))

Quantity = Annotated[
    str,
    Field(max_length=32, pattern=_QUANTITY_PATTERN),
    BeforeValidator(lambda value: str(value) if type(value) is int else value),
    WithJsonSchema({"x-kubernetes-int-or-string": True, "pattern": _QUANTITY_PATTERN, "minimum": 0}),
]
Image = Annotated[str, Field(max_length=512, pattern=r"^[^\s]+$")]


class EnvSource(Schema):
    model_config = ConfigDict(
        json_schema_extra=build_cel_rules(
            ("has(self.secretKeyRef) != has(self.configMapKeyRef)", _ENV_SOURCE_ERROR)
        )
    )

    secret_key_ref: KeyRef | None = Field(None, description="Selects a key of a Secret.")
    config_map_key_ref: KeyRef | None = Field(None, description="Selects a key of a ConfigMap.")

    @model_validator(mode="after")
    def _require_one_reference(self) -> Self:
        if (self.secret_key_ref is None) == (self.config_map_key_ref is None):
            raise ValueError(_ENV_SOURCE_ERROR)
        return self


# An environment variable of the engine container.
class EnvVar(Schema):
    model_config = ConfigDict(
        json_schema_extra=build_cel_rules(("!has(self.value) || !has(self.valueFrom)", _ENV_VALUE_ERROR))
    )

    name: str = Field(
        max_length=253, pattern="^[A-Za-z_][A-Za-z0-9_]*$", description="Name of the environment variable."
    )
    value: str | None = Field(
        None, max_length=32_768, description="Literal value. $(VAR) references are not expanded."
    )
    value_from: EnvSource | None = Field(None, description="Source of the value, instead of `value`.")

    @model_validator(mode="after")
    def _reject_two_values(self) -> Self:
        if self.value is not None and self.value_from is not None:
            raise ValueError(_ENV_VALUE_ERROR)
        return self


class ContainerResources(Schema):
    requests: dict[str, Quantity] = Field(
        {},
        max_length=16,
        description="Resource requests. cpu, memory and ephemeral-storage replace the planned values. "
        "GPU resources are not allowed.",
    )
    limits: dict[str, Quantity] = Field(
        {},
        max_length=16,
        description="Resource limits, such as memory or rdma/ib. GPU resources are not allowed.",
    )


# A read-only volume and its mount path in the engine container.
class VolumeMount(Schema):
    model_config = ConfigDict(
        json_schema_extra=build_cel_rules(
            (
                "[has(self.claimName), has(self.configMapName), has(self.secretName)].exists_one(x, x)",
                _VOLUME_SOURCE_ERROR,
            )
        )
    )

    mount_path: AbsolutePath = Field(description="Path of the read-only mount in the engine container.")
    claim_name: ObjectName | None = Field(
        None, description="Name of a PersistentVolumeClaim, for example with LoRA adapters."
    )
    config_map_name: ObjectName | None = Field(
        None, description="Name of a ConfigMap, for example with a chat template."
    )
    secret_name: ObjectName | None = Field(None, description="Name of a Secret.")

    @model_validator(mode="after")
    def _require_one_source(self) -> Self:
        if [self.claim_name, self.config_map_name, self.secret_name].count(None) != 2:
            raise ValueError(_VOLUME_SOURCE_ERROR)
        return self


class PullSecret(Schema):
    name: ObjectName = Field(description="Name of a Secret in the deployment's namespace.")


class PodSecurityContext(Schema):
    """The user and groups of the engine process."""

    run_as_user: int = Field(
        2000, ge=1, lt=2**31, description="UID of the engine process. vLLM's image defines user 2000."
    )
    run_as_group: int = Field(0, ge=0, lt=2**31, description="Primary GID of the engine process.")
    fs_group: int | None = Field(
        None,
        ge=0,
        lt=2**31,
        description="GID that owns writable volumes. Unset: runAsGroup, if the cache is a claim.",
    )
    supplemental_groups: tuple[int, ...] = Field(
        (),
        max_length=16,
        description="Additional GIDs, such as the owner of /dev/dri on nodes with AMD or Intel GPUs.",
    )


class PodFields(Schema):
    """The Kubernetes pod settings that a user may set on engine pods."""

    labels: dict[str, str] = Field(
        {}, max_length=64, description="Additional pod labels.", json_schema_extra=_RESERVED_KEY_RULE
    )
    annotations: dict[str, str] = Field(
        {}, max_length=64, description="Additional pod annotations.", json_schema_extra=_RESERVED_KEY_RULE
    )
    service_account_name: ObjectName | None = Field(
        None, description="ServiceAccount of the pod. Its token is not mounted."
    )
    priority_class_name: ObjectName | None = Field(None, description="PriorityClass of the pod.")
    runtime_class_name: ObjectName | None = Field(
        None, description="RuntimeClass of the pod. Unset: the operator's setting for the GPU vendor."
    )
    image_pull_secrets: tuple[PullSecret, ...] = Field(
        (), max_length=16, description="Image pull Secrets, in addition to those in the operator's settings."
    )
    resources: ContainerResources = Field(
        ContainerResources.model_construct(),
        description="Resources of the engine container, other than GPUs.",
    )
    security_context: PodSecurityContext = Field(
        PodSecurityContext.model_construct(), description="User and groups of the engine process."
    )
    mounts: tuple[VolumeMount, ...] = Field((), max_length=16, description="Additional read-only volumes.")

    @field_validator("labels", "annotations")
    @classmethod
    def _reject_reserved_keys(cls, entries: dict[str, str]) -> dict[str, str]:
        if any(key.startswith(f"{GROUP}/") for key in entries):
            raise ValueError(_RESERVED_KEY_ERROR)
        return entries


class OverrideSelector(Schema):
    """Selects the replicas that an entry of engine.overrides applies to. Every set field must match."""

    vendor: Vendor | None = Field(None, description="Matches replicas on this vendor's GPUs.")
    products: tuple[str, ...] = Field(
        (), max_length=64, description="Matches replicas that use any of these GPU products."
    )
    role: Role | None = Field(None, description="Matches replicas with this role.")


# Engine settings that apply only to the replicas that `match` selects.
class EngineOverride(Schema):
    match: OverrideSelector = Field(
        description="Selects the replicas that the override applies to. All fields that are set must match."
    )
    image: Image | None = Field(None, description="Replaces engine.image.")
    args: tuple[str, ...] = Field(
        (),
        max_length=256,
        description="Appended to engine.args. Arguments that change memory use are allowed only there.",
    )
    env: tuple[EnvVar, ...] = Field((), max_length=128, description="Appended to engine.env.")
    pod: PodFields | None = Field(
        None, description="Each field that differs from its default replaces that field of engine.pod."
    )


class EngineSpec(EngineSettings):
    """The configuration of the vLLM engines and of the pods that run them."""

    image: Image | None = Field(
        None,
        description="A vLLM image with Shardwright's launcher and plugin. "
        "Unset: the operator's image for the GPU vendor.",
    )
    env: tuple[EnvVar, ...] = Field(
        (),
        max_length=128,
        description="Additional environment variables. Those that select GPUs or addresses are rejected.",
    )
    pod: PodFields = Field(PodFields.model_construct(), description="Fields of the engine pods.")
    overrides: tuple[EngineOverride, ...] = Field(
        (), max_length=16, description="Settings for the replicas that match a selector, applied in order."
    )

    def __hash__(self) -> int:
        """Hash only the EngineSettings fields, which the planner caches on. `pod` holds unhashable dicts."""
        return hash(tuple(getattr(self, name) for name in EngineSettings.model_fields))
