"""PromQL expressions that the dashboards and the rules share. No dashboard depends on a recording rule."""

from dataclasses import dataclass

from generators.scraping import ENGINE_TARGET, OPERATOR_TARGET

# Label lists for `by (...)` and `on (...)`.
BY_DEPLOYMENT = "namespace, deployment"
BY_REPLICA = f"{BY_DEPLOYMENT}, pod"  # a replica is identified by its leader pod
BY_RANK = f"{BY_REPLICA}, rank"
BY_REMEDY = f"{BY_REPLICA}, remedy"

LEADER_COUNT = f'sum(shardwright_leader{{job="{OPERATOR_TARGET.job_name}"}})'


@dataclass(frozen=True)
class QueryBuilder:
    """Each method and property returns PromQL. Metric names are given without `shardwright_` or `vllm:`."""

    rate_window: str
    common_matchers: tuple[str, ...] = ()  # added to every series selector

    def select_series(self, full_name, *matchers):
        joined_matchers = ", ".join((*matchers, *self.common_matchers))
        return f"{full_name}{{{joined_matchers}}}" if joined_matchers else full_name

    def select_gauge(self, name, by, *matchers):
        """Select a Shardwright gauge. `max` deduplicates two operators' series during a leader change."""
        return f"max by ({by}) ({self.select_series(f'shardwright_{name}', *matchers)})"

    def select_planned(self, name):
        return self.select_gauge(f"planned_{name}", BY_REPLICA)

    def select_vllm_metric(self, name, *matchers):
        return self.select_series(f"vllm:{name}", f'job="{ENGINE_TARGET.job_name}"', *matchers)

    def sum_rate(self, vllm_counter, by=BY_REPLICA):
        return f"sum by ({by}) (rate({self.select_vllm_metric(vllm_counter)}[{self.rate_window}]))"

    def compute_mean(self, vllm_histogram):
        """Return the mean per replica. An idle replica has no sample, instead of NaN."""
        total, count = self.sum_rate(f"{vllm_histogram}_sum"), self.sum_rate(f"{vllm_histogram}_count")
        return f"({total} / ({count} > 0))"

    def compute_quantile(self, quantile, vllm_histogram):
        buckets = self.sum_rate(f"{vllm_histogram}_bucket", f"{BY_REPLICA}, le")
        return f"histogram_quantile({quantile}, {buckets})"

    def count_requests(self, state):
        return f"sum by ({BY_REPLICA}) ({self.select_vllm_metric(f'num_requests_{state}')})"

    @property
    def concurrency_ratio(self):
        """(running + waiting requests) / planned concurrency."""
        requests = f"{self.count_requests('running')} + {self.count_requests('waiting')}"
        return f"(({requests}) / {self.select_planned('concurrency')})"

    @property
    def mean_tpot(self):
        return self.compute_mean("request_time_per_output_token_seconds")

    @property
    def tpot_ratio(self):
        """Measured TPOT / planned TPOT. A prefill replica, whose planned TPOT is 0, has no sample."""
        return f"({self.mean_tpot} / ({self.select_planned('time_per_output_token_seconds')} > 0))"

    @property
    def extra_collective_seconds(self):
        """Time per engine step in the collectives that remedies add, on the slowest rank; 0 if none do."""
        count = self.select_gauge("rank_extra_collectives", BY_REPLICA)
        return f"({count} * {self.select_gauge('rank_collective_seconds', BY_REPLICA)} or 0 * {count})"

    @property
    def collective_overhead_ratio(self):
        """extra / (step time - extra), where extra is `extra_collective_seconds`. It is capped at 100."""
        step_seconds = self.compute_mean("inter_token_latency_seconds")
        return f"(1 / clamp_min({step_seconds} / {self.extra_collective_seconds} - 1, 0.01))"

    @property
    def planned_overhead_by_remedy(self):
        """The replica's planned overhead, split between its remedies in proportion to their coarse estimates.

        The budget was checked against the planned overhead, which comes from the cost model. The per-remedy
        estimates ignore the topology and the workload, so their sum may exceed a budget that the plan meets.
        """
        coarse = self.select_gauge("remedy_overhead_ratio", BY_REMEDY)
        scale = f"{self.select_planned('overhead_ratio')} / (sum by ({BY_REPLICA}) ({coarse}) > 0)"
        return f"({coarse} * on ({BY_REPLICA}) group_left () ({scale}))"

    @property
    def overhead_ratio(self):
        """Relative TPOT increase: measured for remedies that add a collective, otherwise estimated."""
        has_collective = self.select_gauge("rank_collective_seconds", BY_REMEDY)
        estimated = f"({self.planned_overhead_by_remedy} unless {has_collective})"
        return f"(sum by ({BY_REPLICA}) ({estimated} or {self.collective_overhead_ratio}))"
