# promtool test rules deploy/prometheus/rules_test.yaml
rule_files: [../helm/weir/files/rules.yaml]
evaluation_interval: 1m
group_eval_order: [weir.recording, weir.autoscaling, weir.alerts]
tests:
  - name: a healthy fleet and an idle one raise nothing
    interval: 1m
    input_series:
      - {series: 'weir_offered_requests_total{fleet="busy",instance="a"}', values: 0+600x60}
      - {series: 'weir_good_requests_total{fleet="busy",instance="a"}', values: 0+600x60}
      - {series: 'weir_offered_requests_total{fleet="busy",instance="b"}', values: 0+360x60}
      - {series: 'weir_good_requests_total{fleet="busy",instance="b"}', values: 0+300x60}
      - {series: 'weir_offered_requests_total{fleet="idle"}', values: 0x60}
      - {series: 'weir_good_requests_total{fleet="idle"}', values: 0x60}
      - {series: 'weir_info{fleet="busy",job="weir-gateway",instance="a"}', values: 1x60}
      - {series: 'process_cpu_seconds_total{fleet="busy",job="weir-gateway",instance="a"}', values: 0+30x60}
      - {series: 'weir_replica_up{fleet="busy",replica="r"}', values: 1x60}
      - {series: 'weir_replica_kv_usage_ratio{fleet="busy",replica="r"}', values: 0.99x60}
      - {series: 'weir_queued_requests{fleet="busy"}', values: 0x60}
    promql_expr_test:
      - {expr: ALERTS, eval_time: 1h, exp_samples: []}
      - expr: weir:attainment:rate5m
        eval_time: 1h
        exp_samples: [{labels: 'weir:attainment:rate5m{fleet="busy"}', value: 0.9375}]

  - name: half the requests miss for an hour, then none
    interval: 1m
    input_series:
      - {series: weir_offered_requests_total, values: 0+600x120}
      - {series: weir_good_requests_total, values: 0+300x60 18600+600x59}
    alert_rule_test:
      - alertname: WeirSloFastBurn
        eval_time: 1h
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations:
              summary: 50% of the last hour's requests missed the SLO.
              action: See which limit is missed on the dashboard; add replicas if demand is above them.
      - {alertname: WeirSloFastBurn, eval_time: 66m, exp_alerts: []}

  - name: a steady 15% of misses is a slow burn only
    interval: 1m
    input_series:
      - {series: weir_offered_requests_total, values: 0+600x60}
      - {series: weir_good_requests_total, values: 0+510x60}
    promql_expr_test:
      - expr: &firing count by (alertname, fleet, replica, instance) (ALERTS{alertstate="firing"})
        eval_time: 1h
        exp_samples: [{labels: '{alertname="WeirSloSlowBurn"}', value: 1}]

  - name: shedding counts the fleet's refusals, not a tenant's
    interval: 1m
    input_series:
      - {series: 'weir_offered_requests_total{fleet="full"}', values: 0+600x15}
      - {series: 'weir_refusals_total{fleet="full",reason="no_slack"}', values: 0+60x15}
      - {series: 'weir_offered_requests_total{fleet="limited"}', values: 0+600x15}
      - {series: 'weir_refusals_total{fleet="limited",reason="token_rate_limit"}', values: 0+300x15}
      - {series: 'weir_refusals_total{fleet="limited",reason="token_budget"}', values: 0+100x15}
      - {series: 'weir_refusals_total{fleet="limited",reason="tenant_inflight"}', values: 0+100x15}
    promql_expr_test:
      - {expr: *firing, eval_time: 15m, exp_samples: [{labels: '{alertname="WeirShedding",fleet="full"}', value: 1}]}

  - name: a replica is down when no gateway can use it and it was not drained
    interval: 1m
    input_series:
      - {series: 'weir_replica_up{instance="a",replica="dead"}', values: 1 0x10}
      - {series: 'weir_replica_up{instance="b",replica="dead"}', values: 1 0x10}
      - {series: 'weir_replica_up{instance="a",replica="cut off"}', values: 0x10}
      - {series: 'weir_replica_up{instance="b",replica="cut off"}', values: 1x10}
      - {series: 'weir_replica_up{instance="a",replica="drained"}', values: 0x10}
      - {series: 'weir_replica_draining{instance="a",replica="drained"}', values: 1x10}
    promql_expr_test:
      - {expr: *firing, eval_time: 2m, exp_samples: []}
      - {expr: *firing, eval_time: 4m, exp_samples: [{labels: '{alertname="WeirReplicaDown",replica="dead"}', value: 1}]}

  - name: an empty fleet alerts at once, a pod that never starts after a model's load time
    interval: 1m
    input_series:
      - {series: 'weir_info{fleet="f"}', values: 1x30}
      - {series: 'up{fleet="f",job="f-vllm",instance="pod"}', values: 0x30}
      - {series: 'up{job="other-gateway",instance="not ours"}', values: 0x30}
    promql_expr_test:
      - {expr: *firing, eval_time: 12m, exp_samples: [{labels: '{alertname="WeirNoReplica",fleet="f"}', value: 1}]}
      - expr: *firing
        eval_time: 21m
        exp_samples:
          - {labels: '{alertname="WeirNoReplica",fleet="f"}', value: 1}
          - {labels: '{alertname="WeirReplicaNotStarting",fleet="f",instance="pod"}', value: 1}

  - name: KV pressure names the full replica while requests wait
    interval: 1m
    input_series:
      - {series: 'weir_replica_kv_usage_ratio{replica="full"}', values: 0.97x15}
      - {series: 'weir_replica_kv_usage_ratio{replica="roomy"}', values: 0.5x15}
      - {series: weir_queued_requests, values: 4x15}
    promql_expr_test:
      - {expr: *firing, eval_time: 10m, exp_samples: [{labels: '{alertname="WeirKvPressure",replica="full"}', value: 1}]}

  - name: one gateway is gone and the other is out of CPU
    interval: 1m
    input_series:
      - {series: 'up{fleet="f",job="f-gateway",instance="a"}', values: 0x15}
      - {series: 'weir_info{fleet="f",job="f-gateway",instance="b"}', values: 1x15}
      - {series: 'weir_replica_up{fleet="f",replica="r"}', values: 1x15}
      - {series: 'process_cpu_seconds_total{fleet="f",job="f-gateway",instance="b"}', values: 0+55x15}
      - {series: 'process_cpu_seconds_total{fleet="f",job="f-vllm",instance="c"}', values: 0+60x15}
    promql_expr_test:
      - expr: *firing
        eval_time: 15m
        exp_samples:
          - {labels: '{alertname="WeirGatewayDown",fleet="f",instance="a"}', value: 1}
          - {labels: '{alertname="WeirGatewayBusy",fleet="f",instance="b"}', value: 1}

  - name: lasting lag alerts, and one stall does not
    interval: 1m
    input_series:
      - {series: 'weir_loop_lag_seconds{instance="a"}', values: 0.3x8}
      - {series: 'weir_loop_lag_seconds{instance="b"}', values: 0.01x5 12 12 0.01}
    promql_expr_test:
      - {expr: *firing, eval_time: 7m, exp_samples: [{labels: '{alertname="WeirGatewayLagging",instance="a"}', value: 1}]}

  - name: a refused configuration alerts until it is mended
    interval: 1m
    input_series:
      - {series: 'weir_config_last_reload_successful{instance="a"}', values: 1 0 0 0 1 1}
      - {series: 'weir_config_last_reload_successful{instance="b"}', values: 1x5}
    promql_expr_test:
      - {expr: *firing, eval_time: 3m, exp_samples: [{labels: '{alertname="WeirConfigNotApplied",instance="a"}', value: 1}]}
      - {expr: *firing, eval_time: 5m, exp_samples: []}

  - name: signals and percentiles sum over gateways and replicas
    interval: 1m
    input_series:
      - {series: 'weir_demand_replicas{instance="a"}', values: 1.5x10}
      - {series: 'weir_demand_replicas{instance="b"}', values: 2x10}
      - {series: 'weir_ttft_seconds_bucket{replica="a",le="1.0"}', values: 0+60x10}
      - {series: 'weir_ttft_seconds_bucket{replica="a",le="+Inf"}', values: 0+60x10}
    promql_expr_test:
      - {expr: weir:demand_replicas:sum, eval_time: 5m, exp_samples: [{labels: weir:demand_replicas:sum, value: 3.5}]}
      - {expr: weir:ttft_seconds:p95, eval_time: 10m, exp_samples: [{labels: weir:ttft_seconds:p95, value: 0.95}]}
