# For `promtool test rules`. Each alert has a case that fires and a similar case that must not.
rule_files: [../../charts/shardwright/generated/rules.yaml]
evaluation_interval: 1m
tests:
  - name: OverheadPastBudget fires when a measured collective is slower than estimated
    interval: 1m
    input_series:
      - {series: 'shardwright_overhead_budget_ratio{namespace="n",deployment="d",pod="operator"}', values: 0.2x30}
      # An engine step takes 50 ms on both pods. Its 25 extra collectives take 10 ms on `slow`, and 1 ms on `fast`.
      - {series: 'vllm:inter_token_latency_seconds_sum{job="shardwright-engine",namespace="n",deployment="d",pod="slow"}', values: 0+5x30}
      - {series: 'vllm:inter_token_latency_seconds_count{job="shardwright-engine",namespace="n",deployment="d",pod="slow"}', values: 0+100x30}
      - {series: 'shardwright_rank_extra_collectives{namespace="n",deployment="d",pod="slow",rank="0"}', values: 25x30}
      - {series: 'shardwright_rank_collective_seconds{namespace="n",deployment="d",pod="slow",rank="0",remedy="reduce"}', values: 0.0001x30}
      - {series: 'shardwright_rank_collective_seconds{namespace="n",deployment="d",pod="slow",rank="1",remedy="reduce"}', values: 0.0004x30}
      - {series: 'shardwright_remedy_overhead_ratio{namespace="n",deployment="d",pod="slow",remedy="reduce"}', values: 0.03x30}
      - {series: 'shardwright_remedy_overhead_ratio{namespace="n",deployment="d",pod="slow",remedy="pad-heads"}', values: 0.1x30}
      - {series: 'vllm:inter_token_latency_seconds_sum{job="shardwright-engine",namespace="n",deployment="d",pod="fast"}', values: 0+5x30}
      - {series: 'vllm:inter_token_latency_seconds_count{job="shardwright-engine",namespace="n",deployment="d",pod="fast"}', values: 0+100x30}
      - {series: 'shardwright_rank_extra_collectives{namespace="n",deployment="d",pod="fast",rank="0"}', values: 25x30}
      - {series: 'shardwright_rank_collective_seconds{namespace="n",deployment="d",pod="fast",rank="0",remedy="reduce"}', values: 0.00004x30}
      - {series: 'shardwright_remedy_overhead_ratio{namespace="n",deployment="d",pod="fast",remedy="reduce"}', values: 0.19x30}
      - {series: 'shardwright_remedy_overhead_ratio{namespace="n",deployment="d",pod="fast",remedy="pad-heads"}', values: 0.1x30}
      # The plan's estimate for `slow` is half the sum of its remedies' estimates, so its padding adds 5%.
      - {series: 'shardwright_planned_overhead_ratio{namespace="n",deployment="d",pod="slow"}', values: 0.065x30}
      - {series: 'shardwright_planned_overhead_ratio{namespace="n",deployment="d",pod="fast"}', values: 0.19x30}
      # The plan of `padded` is within the budget, although its remedy's coarse estimate is not.
      - {series: 'shardwright_remedy_overhead_ratio{namespace="n",deployment="d",pod="padded",remedy="pad-heads"}', values: 0.3x30}
      - {series: 'shardwright_planned_overhead_ratio{namespace="n",deployment="d",pod="padded"}', values: 0.15x30}
    alert_rule_test:
      - {alertname: ShardwrightOverheadPastBudget, eval_time: 10m}
      - alertname: ShardwrightOverheadPastBudget
        eval_time: 25m
        exp_alerts:
          - exp_labels: {severity: warning, namespace: "n", deployment: d, pod: slow}
            exp_annotations:
              summary: Remedies increase the TPOT of n/d by 30% on pod slow, which exceeds mitigations.maxOverheadPercent.

  - name: SlowerThanPlanned ignores overloaded replicas and prefill replicas
    interval: 1m
    input_series:
      - {series: 'shardwright_planned_time_per_output_token_seconds{namespace="n",deployment="d",pod="slow"}', values: 0.02x30}
      - {series: 'shardwright_planned_concurrency{namespace="n",deployment="d",pod="slow"}', values: 16x30}
      - {series: 'vllm:request_time_per_output_token_seconds_sum{job="shardwright-engine",namespace="n",deployment="d",pod="slow"}', values: 0+6x30}
      - {series: 'vllm:request_time_per_output_token_seconds_count{job="shardwright-engine",namespace="n",deployment="d",pod="slow"}', values: 0+100x30}
      - {series: 'vllm:num_requests_running{job="shardwright-engine",namespace="n",deployment="d",pod="slow"}', values: 8x30}
      - {series: 'vllm:num_requests_waiting{job="shardwright-engine",namespace="n",deployment="d",pod="slow"}', values: 0x30}
      - {series: 'shardwright_planned_time_per_output_token_seconds{namespace="n",deployment="d",pod="busy"}', values: 0.02x30}
      - {series: 'shardwright_planned_concurrency{namespace="n",deployment="d",pod="busy"}', values: 16x30}
      - {series: 'vllm:request_time_per_output_token_seconds_sum{job="shardwright-engine",namespace="n",deployment="d",pod="busy"}', values: 0+6x30}
      - {series: 'vllm:request_time_per_output_token_seconds_count{job="shardwright-engine",namespace="n",deployment="d",pod="busy"}', values: 0+100x30}
      - {series: 'vllm:num_requests_running{job="shardwright-engine",namespace="n",deployment="d",pod="busy"}', values: 24x30}
      - {series: 'vllm:num_requests_waiting{job="shardwright-engine",namespace="n",deployment="d",pod="busy"}', values: 8x30}
      - {series: 'up{job="shardwright-engine",namespace="n",deployment="d",pod="prefill",role="prefill"}', values: 1x30}
      - {series: 'shardwright_planned_time_per_output_token_seconds{namespace="n",deployment="d",pod="prefill"}', values: 0x30}
      - {series: 'shardwright_planned_concurrency{namespace="n",deployment="d",pod="prefill"}', values: 16x30}
      - {series: 'vllm:request_time_per_output_token_seconds_sum{job="shardwright-engine",namespace="n",deployment="d",pod="prefill"}', values: 0+1x30}
      - {series: 'vllm:request_time_per_output_token_seconds_count{job="shardwright-engine",namespace="n",deployment="d",pod="prefill"}', values: 0+100x30}
      - {series: 'vllm:num_requests_running{job="shardwright-engine",namespace="n",deployment="d",pod="prefill"}', values: 4x30}
      - {series: 'vllm:num_requests_waiting{job="shardwright-engine",namespace="n",deployment="d",pod="prefill"}', values: 0x30}
    alert_rule_test:
      - alertname: ShardwrightSlowerThanPlanned
        eval_time: 25m
        exp_alerts:
          - exp_labels: {severity: warning, namespace: "n", deployment: d, pod: slow}
            exp_annotations:
              summary: The TPOT of n/d is 3.0 times the planned TPOT on pod slow, at or below the planned concurrency.
    promql_expr_test:
      - expr: deployment:shardwright_capacity_in_use:sum
        eval_time: 5m
        exp_samples:
          - {labels: 'deployment:shardwright_capacity_in_use:sum{namespace="n",deployment="d"}', value: 2.5}

  - name: LinkDegraded ignores idle GPUs and deleted nodes
    interval: 1m
    input_series:
      - {series: 'shardwright_gpu_link_width_ratio{node="a",gpu="0"}', values: 1x5 0.25x60}
      - {series: 'shardwright_gpu_link_width_ratio{node="a",gpu="1"}', values: 0.5x20 1 0.5x20 1 0.5x20}
      - {series: 'shardwright_gpu_link_width_ratio{node="deleted",gpu="0"}', values: 0.5x40 stale}
    alert_rule_test:
      - alertname: ShardwrightLinkDegraded
        eval_time: 50m
        exp_alerts:
          - exp_labels: {severity: warning, node: a, gpu: "0"}
            exp_annotations: {summary: GPU 0 on node a runs at 25% of its maximum PCIe link width.}

  - name: AgentStale fires without a heartbeat
    interval: 1m
    input_series:
      - {series: 'shardwright_agent_age_seconds{node="silent"}', values: 0+60x20}
      - {series: 'shardwright_agent_age_seconds{node="healthy"}', values: 59x20}
    alert_rule_test:
      - {alertname: ShardwrightAgentStale, eval_time: 9m}
      - alertname: ShardwrightAgentStale
        eval_time: 12m
        exp_alerts:
          - exp_labels: {severity: warning, node: silent}
            exp_annotations: {summary: The last heartbeat of the agent on node silent was 12m 0s ago.}

  - name: RolloutStuck stays pending across a leader change
    interval: 1m
    input_series:
      - {series: 'shardwright_deployment_condition{namespace="n",deployment="d",condition="Progressing",reason="Halted",pod="old"}', values: 0x6 stale}
      - {series: 'shardwright_deployment_condition{namespace="n",deployment="d",condition="Progressing",reason="Halted",pod="new"}', values: _x5 0x20}
      - {series: 'shardwright_deployment_condition{namespace="n",deployment="done",condition="Progressing",reason="Complete"}', values: 0x20}
      - {series: 'shardwright_deployment_condition{namespace="n",deployment="moving",condition="Progressing",reason="RollingOut"}', values: 1x20}
    alert_rule_test:
      - alertname: ShardwrightRolloutStuck
        eval_time: 12m
        exp_alerts:
          - exp_labels: {severity: warning, namespace: "n", deployment: d, reason: Halted}
            exp_annotations: {summary: "The rollout of n/d is not progressing: Halted."}

  - name: NotServing ignores a first start and a scale to zero
    interval: 1m
    input_series:
      - {series: 'shardwright_deployment_replicas{namespace="n",deployment="down",state="ready"}', values: 1x3 0x20}
      - {series: 'shardwright_deployment_replicas{namespace="n",deployment="down",state="desired"}', values: 1x24}
      - {series: 'shardwright_deployment_replicas{namespace="n",deployment="new",state="ready"}', values: 0x24}
      - {series: 'shardwright_deployment_replicas{namespace="n",deployment="new",state="desired"}', values: 1x24}
      - {series: 'shardwright_deployment_replicas{namespace="n",deployment="off",state="ready"}', values: 1x3 0x20}
      - {series: 'shardwright_deployment_replicas{namespace="n",deployment="off",state="desired"}', values: 1x3 0x20}
    alert_rule_test:
      - alertname: ShardwrightNotServing
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: critical, namespace: "n", deployment: down}
            exp_annotations: {summary: "n/down has no ready replica, and had one within the last 24 hours."}

  - name: NoLeader fires when no standby replaces the leader
    interval: 1m
    input_series:
      - {series: 'shardwright_leader{job="shardwright-operator",pod="a"}', values: 1x10 stale}
      - {series: 'shardwright_leader{job="shardwright-operator",pod="b"}', values: 0x20}
    alert_rule_test:
      - {alertname: ShardwrightNoLeader, eval_time: 10m}
      - alertname: ShardwrightNoLeader
        eval_time: 18m
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations:
              summary: No Shardwright operator is the leader, so failed replicas are not replaced and no other alert can fire.
