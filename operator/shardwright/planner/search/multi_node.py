"""Generates replicas that span nodes: pipelines across nodes, and stages that span nodes.

For each GPU group size, replicas are tried on increasing node counts, up to one node more than the minimum.

A group is the GPUs that one pipeline stage uses on one node. A source (`_PoolGPUGroups`) is the groups that
each node of a pool offers. A candidate is one parallel layout (TP, PP and DP sizes) evaluated on one set of
GPUs. A product is a GPU model, such as H100 SXM.
"""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from enum import Enum, auto
from itertools import groupby, permutations
from typing import Any, NamedTuple

from shardwright.fleet.types import GPUSpec, Node
from shardwright.planner.cost.topology import TopologyBuilder
from shardwright.planner.schema.device import DeviceRef
from shardwright.planner.schema.node_filters import PodShape
from shardwright.planner.search.candidate import (
    Candidate,
    FeasibleCandidate,
    RejectedCandidate,
    RejectionCause,
)
from shardwright.planner.search.evaluator import CandidateEvaluator
from shardwright.planner.search.gpu_groups import MAX_PERMUTED_STAGES, GPUGroup
from shardwright.planner.search.node_classes import NodeClass
from shardwright.translator.layout import Layout

MAX_NODES_PER_REPLICA = 256
# The maximum node count of one stage, unless `parallelism` requires more. Larger stages are too slow.
_MAX_TP_NODES, _MAX_DP_NODES = 4, 16
# More stages rarely fix a violated constraint, so the search stops this many nodes after the first violation.
_MAX_EXTRA_NODES_AFTER_REJECTION = 3
_SHAPE_REJECTIONS = RejectionCause.CONSTRAINT, RejectionCause.KV_TRANSFER


class MultiNodeMode(Enum):
    """The kind of multi-node replica to generate."""

    HOMOGENEOUS = auto()  # one GPU product, and every TP group within a node
    HETEROGENEOUS = auto()  # pipeline stages on different products of one vendor
    CROSS_NODE_TP = auto()  # TP all-reduces cross the network


class NodePool(NamedTuple):
    """The nodes of one `NodeClass` that can each run `max_ranks` ranks. Not a cloud provider's node pool."""

    node_class: NodeClass
    max_ranks: int


class PoolNode(NamedTuple):
    """A placeholder for one node of a pool."""

    pool: NodePool
    node_index: int


class NodeGPUGroup(NamedTuple):
    node: PoolNode
    positions: GPUGroup
    gpu_spec: GPUSpec


type StageGroups = Sequence[Sequence[NodeGPUGroup]]  # for each stage, one group on each of its nodes


class MultiNodeOption(NamedTuple):
    """A feasible candidate and the GPUs that it needs on the nodes of each pool."""

    candidate: FeasibleCandidate
    stages: StageGroups
    gpu_count: int  # includes the unused GPUs of nodes that it takes exclusively

    def get_pod_shapes(self) -> dict[PoolNode, PodShape]:
        return self.candidate.get_pod_shapes(
            [group.node for group in stage for _ in group.positions] for stage in self.stages
        )


class MultiNodeOptions(NamedTuple):
    """The feasible options of one multi-node search, and every candidate that it evaluated."""

    feasible: list[MultiNodeOption]
    evaluated: dict[Candidate, None]  # an ordered set, which includes the rejected ones


class _PoolGPUGroups(NamedTuple):
    """The disjoint groups of one size and product that each node of a pool has."""

    pool: NodePool
    gpu_spec: GPUSpec
    groups: list[GPUGroup]


def generate_multi_node_options(
    evaluator: CandidateEvaluator,
    pool_sizes: tuple[tuple[NodePool, int], ...],
    gpu_specs: tuple[GPUSpec, ...],
    mode: MultiNodeMode,
    max_gpu_count: int | None,
) -> MultiNodeOptions:
    """Evaluate replicas of up to `max_gpu_count` GPUs of `gpu_specs`. `pool_sizes` has the node counts."""
    enumerator = _MultiNodeEnumerator(evaluator, dict(pool_sizes), mode, max_gpu_count)
    if sum(node_count for _, node_count in pool_sizes) > 1:
        for group_size in range(max(pool.max_ranks for pool, _ in pool_sizes), 0, -1):
            enumerator.evaluate_group_size(group_size, gpu_specs)
    return enumerator.options


def get_pool_nodes(stages: StageGroups) -> list[PoolNode]:
    return list(dict.fromkeys(group.node for stage in stages for group in stage))


def bind_stages(stages: StageGroups, nodes: Mapping[PoolNode, Node]) -> tuple[tuple[DeviceRef, ...], ...]:
    """Return the GPUs of each stage, with `nodes` substituted for the placeholders."""
    return tuple(
        tuple([DeviceRef(nodes[group.node], position) for group in stage for position in group.positions])
        for stage in stages
    )


class _MultiNodeEnumerator:
    def __init__(
        self,
        evaluator: CandidateEvaluator,
        pool_sizes: Mapping[NodePool, int],
        mode: MultiNodeMode,
        max_gpu_count: int | None,
    ) -> None:
        self._evaluator = evaluator
        self._parallelism = evaluator.context.parallelism
        self._pool_sizes = pool_sizes
        self._mode = mode
        self._max_gpu_count = max_gpu_count
        self._node_views: dict[PoolNode, Node] = {}
        self._topology_builder = TopologyBuilder()
        # Lowered once a layout is checked: vLLM needs certain layers, such as attention, in every stage.
        self._max_useful_pp_size = evaluator.max_stage_count
        self.options = MultiNodeOptions([], {})

    def evaluate_group_size(self, group_size: int, gpu_specs: Sequence[GPUSpec]) -> None:
        if self._mode is MultiNodeMode.HETEROGENEOUS:  # one unsupported product would reject every pipeline
            gpu_specs = [spec for spec in gpu_specs if self._supports_model(spec, group_size)]
        sources = []
        for pool in self._pool_sizes:
            enumerator = pool.node_class.multi_node_groups
            for spec in filter(gpu_specs.__contains__, enumerator.gpu_specs):
                if groups := enumerator.find_disjoint_groups(spec, group_size)[
                    : pool.max_ranks // group_size
                ]:
                    sources.append(_PoolGPUGroups(pool, spec, groups))
        for ordered_sources in self._get_source_orders(sources) if sources else ():
            node_groups = self._expand_sources(ordered_sources, group_size)
            if self._mode is not MultiNodeMode.CROSS_NODE_TP:
                self._evaluate_until_cutoff(self._iter_pipelines(node_groups, group_size))
            if self._mode is not MultiNodeMode.HETEROGENEOUS:
                self._evaluate_until_cutoff(self._iter_cross_node_stages(node_groups, group_size))

    def _supports_model(self, spec: GPUSpec, group_size: int) -> bool:
        return any(
            not self._evaluator.check_compatibility(layout, (spec,), None).rejection_reason
            for layout in self._evaluator.get_layouts(group_size, self._parallelism.pipeline or 2)
        )

    def _get_source_orders(self, sources: Sequence[_PoolGPUGroups]) -> Iterable[list[_PoolGPUGroups]]:
        """Sort `sources` once for each heuristic. A replica uses a prefix of one of the distinct orders."""
        pool_memory_bytes = Counter[NodePool]()
        for source in sources:
            pool_memory_bytes[source.pool] += len(source.groups) * source.gpu_spec.memory_bytes

        def get_sort_keys(source: _PoolGPUGroups) -> dict[str, Any]:
            node_class, spec = source.pool.node_class, source.gpu_spec
            network = node_class.template.network
            return {
                "node_memory": -pool_memory_bytes[source.pool],
                "links": node_class.multi_node_groups.get_probe_seconds(source.groups[-1]),
                "network": (not network.rdma, -network.gbps),
                "gpu_memory": -spec.memory_bytes,
                "memory_bandwidth": -spec.memory_bytes_per_s,
                "product_rank": self._evaluator.get_product_rank(spec.product),
            }

        keyed_sources = [(get_sort_keys(source), source) for source in sources]

        def sort_sources(primary_key: str) -> list[_PoolGPUGroups]:
            ordered = sorted(keyed_sources, key=lambda entry: (entry[0][primary_key], *entry[0].values()))
            return [source for _, source in ordered]

        primary_keys = ["node_memory", "links", "network"]
        if self._mode is MultiNodeMode.HETEROGENEOUS:
            primary_keys = ["node_memory", "gpu_memory", "memory_bandwidth", "product_rank"]
        orders = map(sort_sources, primary_keys)
        return {tuple((source.pool, source.gpu_spec) for source in order): order for order in orders}.values()

    def _expand_sources(self, sources: Sequence[_PoolGPUGroups], group_size: int) -> list[NodeGPUGroup]:
        """Return the groups of `sources` on every node of their pools, within each node's rank limit."""
        node_groups: list[NodeGPUGroup] = []
        group_counts = Counter[PoolNode]()
        for pool, pool_sources in groupby(sources, lambda source: source.pool):
            groups = [(positions, source.gpu_spec) for source in pool_sources for positions in source.groups]
            for node_index in range(self._pool_sizes[pool]):
                if len(node_groups) >= MAX_NODES_PER_REPLICA:
                    return node_groups
                node = PoolNode(pool, node_index)
                added_groups = groups[: pool.max_ranks // group_size - group_counts[node]]
                group_counts[node] += len(added_groups)
                node_groups += [NodeGPUGroup(node, positions, spec) for positions, spec in added_groups]
        return node_groups

    def _iter_pipelines(
        self, groups: Sequence[NodeGPUGroup], group_size: int
    ) -> Iterator[tuple[Layout, StageGroups]]:
        """Yield pipelines with one group per stage, by increasing PP size."""
        is_mixed = self._mode is MultiNodeMode.HETEROGENEOUS
        for pp_size in range(2, min(len(groups), self._evaluator.max_stage_count) + 1):
            if pp_size > self._max_useful_pp_size and not self._parallelism.pipeline:
                return
            if not (layouts := self._evaluator.get_layouts(group_size, pp_size)):
                continue
            orders: Iterable[Sequence[NodeGPUGroup]] = permutations(groups, pp_size)
            if len(groups) > MAX_PERMUTED_STAGES:
                groups_by_node: dict[PoolNode, list[NodeGPUGroup]] = {}
                for group in groups[:pp_size]:
                    groups_by_node.setdefault(group.node, []).append(group)
                forward_order = [group for node_groups in groups_by_node.values() for group in node_groups]
                orders = [forward_order, forward_order[::-1]] if is_mixed else [forward_order]
            for order in orders:
                spans_nodes = any(group.node != order[0].node for group in order)
                if spans_nodes and (
                    not is_mixed or any(group.gpu_spec != order[0].gpu_spec for group in order)
                ):
                    yield from ((layout, [[group] for group in order]) for layout in layouts)

    def _iter_cross_node_stages(
        self, groups: Sequence[NodeGPUGroup], group_size: int
    ) -> Iterator[tuple[Layout, StageGroups]]:
        """Yield replicas whose stages have one group on each of several nodes, by increasing node count.

        Unless `parallelism` fixes the size that spans nodes, a group must be all the node's free GPUs.
        """
        fixed, is_cross_node_tp = self._parallelism, self._mode is MultiNodeMode.CROSS_NODE_TP
        is_size_fixed = (fixed.data or 1) > 1 or (is_cross_node_tp and fixed.tensor)
        first_groups = [next(node_groups) for _, node_groups in groupby(groups, lambda group: group.node)]
        if not is_size_fixed:
            if group_size != groups[0].node.pool.node_class.count_free_gpus(groups[0].gpu_spec):
                return
            first_groups = first_groups[: _MAX_TP_NODES if is_cross_node_tp else _MAX_DP_NODES]
        for node_count in range(2, len(first_groups) + 1):
            max_pp_size = min(node_count // 2, self._evaluator.max_stage_count)
            for pp_size in range(1, max_pp_size + 1) if is_size_fixed else [fixed.pipeline or 1]:
                nodes_per_stage, remainder = divmod(node_count, pp_size)
                if nodes_per_stage < 2 or remainder:
                    continue
                starts = range(0, node_count, nodes_per_stage)
                for layout in self._evaluator.get_layouts(nodes_per_stage * group_size, pp_size):
                    is_tp_within_node = group_size % layout.tensor == 0
                    is_tp_over_whole_groups = not is_tp_within_node and layout.tensor % group_size == 0
                    if is_tp_over_whole_groups if is_cross_node_tp else is_tp_within_node:
                        yield layout, [first_groups[start : start + nodes_per_stage] for start in starts]

    def _evaluate_until_cutoff(self, replicas: Iterable[tuple[Layout, StageGroups]]) -> None:
        """Evaluate `replicas`, which increase in size, until more nodes cannot give a better one."""
        max_node_count, first_rejected_node_count, largest_undersized = MAX_NODES_PER_REPLICA, None, None
        for layout, stages in replicas:
            if self._max_gpu_count is not None and layout.ranks > self._max_gpu_count:
                break
            if self._evaluator.is_undersized(layout, [stage[0].gpu_spec for stage in stages]):
                largest_undersized = layout, stages
                continue
            largest_undersized, node_count = None, len(get_pool_nodes(stages))
            extra_node_count = node_count - (first_rejected_node_count or node_count)
            if node_count > max_node_count or extra_node_count > _MAX_EXTRA_NODES_AFTER_REJECTION:
                break
            if (candidate := self._evaluate_replica(layout, stages)) is None:
                continue
            cause = candidate.cause if isinstance(candidate, RejectedCandidate) else None
            is_shape_rejected = cause in _SHAPE_REJECTIONS
            first_rejected_node_count = (
                (first_rejected_node_count or node_count) if is_shape_rejected else None
            )
            if cause in (None, RejectionCause.LATENCY_TARGET):  # the model fits
                max_node_count = min(max_node_count, node_count + 1)
        if largest_undersized:  # so that NoPlanError can state the missing memory
            self._evaluate_replica(*largest_undersized)

    def _evaluate_replica(self, layout: Layout, stages: StageGroups) -> Candidate | None:
        nodes = get_pool_nodes(stages)
        for node in nodes:
            if node not in self._node_views:
                node_class = node.pool.node_class
                named_template = replace(node_class.template, name=str(len(self._node_views)))
                self._node_views[node] = node_class.build_multi_node_view(named_template)
        devices = bind_stages(stages, self._node_views)
        if (candidate := self._evaluator.evaluate_candidate(layout, devices, self._topology_builder)) is None:
            return None
        self.options.evaluated[candidate] = None
        if candidate.compatibility:
            self._max_useful_pp_size = self._evaluator.count_required_layers(candidate.compatibility)
        if isinstance(candidate, FeasibleCandidate):
            self.options.feasible.append(MultiNodeOption(candidate, stages, _count_reserved_gpus(stages)))
        return candidate


def _count_reserved_gpus(stages: StageGroups) -> int:
    gpu_counts = Counter[PoolNode]()
    for stage in stages:
        for group in stage:
            gpu_counts[group.node] += len(group.positions)
    return sum(
        node.pool.node_class.free_gpu_count if node.pool.node_class.exclusive_groups else gpu_count
        for node, gpu_count in gpu_counts.items()
    )
