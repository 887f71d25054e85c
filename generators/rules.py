"""Prometheus recording rules and alerts."""

from generators.queries import BY_DEPLOYMENT, BY_REPLICA, LEADER_COUNT, QueryBuilder
from shardwright.api.gpu_node import STALE_AFTER_SECONDS
from shardwright.controller.reasons import Reason

_DEPLOYMENT_TEMPLATE = "{{ $labels.namespace }}/{{ $labels.deployment }}"
_PERCENT_TEMPLATE = "{{ $value | humanizePercentage }}"
_CONCURRENCY_RECORD = "pod:shardwright_capacity_in_use:ratio"
_OVERHEAD_RECORD = "pod:shardwright_overhead:ratio"
_BLOCKED_ROLLOUT_REASONS = (Reason.DEADLINE_EXCEEDED, Reason.HALTED, Reason.NO_ROOM_TO_SURGE)

_promql = QueryBuilder(rate_window="5m")


def build_rule_file():
    return {"groups": [{"name": "shardwright", "rules": [*_iter_recording_rules(), *_iter_alerts()]}]}


def _iter_recording_rules():
    yield {"record": _CONCURRENCY_RECORD, "expr": _promql.concurrency_ratio}
    yield {
        "record": "deployment:shardwright_capacity_in_use:sum",
        "expr": f"sum by ({BY_DEPLOYMENT}) "
        f'({_CONCURRENCY_RECORD} unless on ({BY_REPLICA}) up{{role="prefill"}})',
    }
    yield {"record": _OVERHEAD_RECORD, "expr": _promql.overhead_ratio}


def _iter_alerts():
    budget = _promql.select_gauge("overhead_budget_ratio", BY_DEPLOYMENT)
    yield _build_alert(
        "OverheadPastBudget",
        f"{_OVERHEAD_RECORD} > on ({BY_DEPLOYMENT}) group_left {budget}",
        "15m",
        f"Remedies increase the TPOT of {_DEPLOYMENT_TEMPLATE} by {_PERCENT_TEMPLATE} on pod "
        "{{ $labels.pod }}, which exceeds mitigations.maxOverheadPercent.",
    )
    # A replica above its planned concurrency is expected to be slower than planned.
    yield _build_alert(
        "SlowerThanPlanned",
        f"{_promql.tpot_ratio} > 2 and avg_over_time({_CONCURRENCY_RECORD}[{_promql.rate_window}]) <= 1",
        "15m",
        f'The TPOT of {_DEPLOYMENT_TEMPLATE} is {{{{ $value | printf "%.1f" }}}} times the planned TPOT on '
        "pod {{ $labels.pod }}, at or below the planned concurrency.",
    )
    # Some GPUs reduce their link width while idle, so the maximum over 30 minutes is used.
    yield _build_alert(
        "LinkDegraded",
        "max by (node, gpu) (max_over_time(shardwright_gpu_link_width_ratio[30m])) < 1"
        " and on (node, gpu) shardwright_gpu_link_width_ratio",
        "5m",
        "GPU {{ $labels.gpu }} on node {{ $labels.node }} runs at "
        f"{_PERCENT_TEMPLATE} of its maximum PCIe link width.",
    )
    yield _build_alert(
        "AgentStale",
        f"{_promql.select_gauge('agent_age_seconds', 'node')} > {STALE_AFTER_SECONDS}",
        "5m",
        "The last heartbeat of the agent on node {{ $labels.node }} was {{ $value | humanizeDuration }} ago.",
    )
    is_blocked = 'condition="Progressing"', f'reason=~"{"|".join(_BLOCKED_ROLLOUT_REASONS)}"'
    yield _build_alert(
        "RolloutStuck",
        _promql.select_gauge("deployment_condition", f"{BY_DEPLOYMENT}, reason", *is_blocked),
        "10m",
        f"The rollout of {_DEPLOYMENT_TEMPLATE} is not progressing: {{{{ $labels.reason }}}}.",
    )
    ready, desired = (
        _promql.select_gauge("deployment_replicas", BY_DEPLOYMENT, f'state="{state}"')
        for state in ("ready", "desired")
    )
    peak_ready = 'max_over_time(shardwright_deployment_replicas{state="ready"}[1d])'
    yield _build_alert(
        "NotServing",
        f"{ready} == 0 and {desired} > 0 and max by ({BY_DEPLOYMENT}) ({peak_ready}) > 0",
        "10m",
        f"{_DEPLOYMENT_TEMPLATE} has no ready replica, and had one within the last 24 hours.",
        severity="critical",
    )
    yield _build_alert(
        "NoLeader",
        f"absent({LEADER_COUNT} > 0)",
        "5m",
        "No Shardwright operator is the leader, "
        "so failed replicas are not replaced and no other alert can fire.",
        severity="critical",
    )


def _build_alert(name, expression, pending_duration, summary, severity="warning"):
    return {
        "alert": f"Shardwright{name}",
        "expr": expression,
        "for": pending_duration,
        "labels": {"severity": severity},
        "annotations": {"summary": summary},
    }
