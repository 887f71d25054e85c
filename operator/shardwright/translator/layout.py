"""The parallel sizes of one replica."""

from functools import lru_cache

from pydantic import Field

from shardwright.utils.schema import Schema

MAX_PARALLEL_SIZE = 256


class Layout(Schema):
    """How one replica is parallelized: its TP, PP and DP sizes, and whether it uses expert parallelism."""

    tensor: int = Field(1, ge=1, le=MAX_PARALLEL_SIZE, description="Tensor parallel (TP) size.")
    pipeline: int = Field(1, ge=1, le=MAX_PARALLEL_SIZE, description="Pipeline parallel (PP) size.")
    data: int = Field(
        1,
        ge=1,
        le=MAX_PARALLEL_SIZE,
        description="Data parallel (DP) size: attention replicas that share the experts.",
    )
    expert: bool = Field(
        False, description="Expert parallelism (EP): distribute whole experts instead of sharding each."
    )

    @property
    def ranks(self) -> int:
        """The world size: one rank per GPU."""
        return self.data * self.pipeline * self.tensor

    def __str__(self) -> str:
        sizes = [f"{name}{size}" for name, size in (("PP", self.pipeline), ("DP", self.data)) if size > 1]
        return " x ".join([f"TP{self.tensor}", *sizes]) + (" with EP" if self.expert else "")


@lru_cache(maxsize=1024)
def get_single_stage_layout(layout: Layout) -> Layout:
    """Return `layout` with `pipeline=1`."""
    return layout.model_copy(update={"pipeline": 1})
