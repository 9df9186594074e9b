# Series are kept apart by `namespace` and `fleet`, which the chart's ServiceMonitor sets; neither has to be present.
groups:
  - name: weir.recording
    rules:
      - record: weir:attainment_target
        expr: vector(0.95)
      - record: weir:goodput:rate5m
        expr: sum by (namespace, fleet) (rate(weir_good_requests_total[5m]))
      - record: weir:offered:rate5m
        expr: sum by (namespace, fleet) (rate(weir_offered_requests_total[5m]))
      - record: weir:attainment:rate5m
        expr: weir:goodput:rate5m / (weir:offered:rate5m > 0)
      - record: weir:attainment:rate30m
        expr: |
          sum by (namespace, fleet) (rate(weir_good_requests_total[30m]))
          / (sum by (namespace, fleet) (rate(weir_offered_requests_total[30m])) > 0)
      - record: weir:attainment:rate1h
        expr: |
          sum by (namespace, fleet) (rate(weir_good_requests_total[1h]))
          / (sum by (namespace, fleet) (rate(weir_offered_requests_total[1h])) > 0)
      - record: weir:attainment:rate6h
        expr: |
          sum by (namespace, fleet) (rate(weir_good_requests_total[6h]))
          / (sum by (namespace, fleet) (rate(weir_offered_requests_total[6h])) > 0)
      # A tenant over its own limits says nothing about the fleet.
      - record: weir:shed:rate5m
        expr: |
          sum by (namespace, fleet) (rate(weir_refusals_total{reason!~".*rate_limit|token_budget|tenant_inflight"}[5m]))
          / (weir:offered:rate5m > 0)
      - record: weir:ttft_seconds:p95
        expr: histogram_quantile(0.95, sum by (namespace, fleet, model, le) (rate(weir_ttft_seconds_bucket[5m])))
      - record: weir:tpot_seconds:p95
        expr: histogram_quantile(0.95, sum by (namespace, fleet, model, le) (rate(weir_tpot_seconds_bucket[5m])))

  - name: weir.autoscaling
    rules:
      - record: weir:demand_replicas:sum
        expr: sum by (namespace, fleet) (weir_demand_replicas)
      - record: weir:inflight_requests:sum
        expr: sum by (namespace, fleet) (weir_inflight_requests)
      - record: weir:vllm_waiting:sum
        expr: sum by (namespace, fleet) (vllm:num_requests_waiting)
      - record: weir:vllm_kv_usage:sum
        expr: sum by (namespace, fleet) (vllm:kv_cache_usage_perc)
      # Absent while those may read too low, which keeps an HPA from scaling down. In the last two minutes a target failed
      # a scrape, appeared, vanished, went unscraped or restarted; or a gateway had a replica down, or had none.
      - record: weir:steady:sum
        expr: |
          0 * count by (namespace, fleet) (weir_info or vllm:num_requests_running) unless on (namespace, fleet) (
            min_over_time(up{job=~".*(weir|gateway|vllm).*"}[2m]) == 0
            or (up{job=~".*(weir|gateway|vllm).*"} unless up offset 2m)
            or (last_over_time(up{job=~".*(weir|gateway|vllm).*"}[3m]) unless up)
            or time() - timestamp(up{job=~".*(weir|gateway|vllm).*"}) > 90
            or (time() - process_start_time_seconds < 120 and on (job, instance) up{job=~".*(weir|gateway|vllm).*"})
            or (min_over_time(weir_replica_up[2m]) == 0 unless weir_replica_draining == 1)
            or (weir_info unless on (instance) (weir_replica_up and on (instance) weir_replica_up offset 2m))
          )

  - name: weir.alerts
    rules:
      # The long window shows that it matters, the short one that it is still happening.
      - alert: WeirSloFastBurn
        expr: |
          1 - weir:attainment:rate1h > 6 * (1 - scalar(weir:attainment_target))
          and 1 - weir:attainment:rate5m > 6 * (1 - scalar(weir:attainment_target))
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $value | humanizePercentage }} of the last hour's requests missed the SLO."
          action: See which limit is missed on the dashboard; add replicas if demand is above them.
      - alert: WeirSloSlowBurn
        expr: |
          1 - weir:attainment:rate6h > 2 * (1 - scalar(weir:attainment_target))
          and 1 - weir:attainment:rate30m > 2 * (1 - scalar(weir:attainment_target))
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value | humanizePercentage }} of the last six hours' requests missed the SLO."
          action: Replay the request log with weir capacity to size the fleet.
      - alert: WeirShedding
        expr: weir:shed:rate5m > 0.05
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value | humanizePercentage }} of requests are being refused."
          action: Add replicas, or move batch traffic to a lower service class.
      # A replica that was drained on purpose is not down.
      - alert: WeirReplicaDown
        expr: |
          max by (namespace, fleet, replica) (weir_replica_up) == 0
          unless max by (namespace, fleet, replica) (weir_replica_draining) == 1
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "No gateway can use {{ $labels.replica }}."
          action: Run weir doctor against it and read its log.
      # Kubernetes drops a pod that is not ready from DNS, so the gateways never report it.
      - alert: WeirReplicaNotStarting
        expr: up{job=~".*-vllm", fleet!=""} == 0
        for: 20m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} has not answered for longer than a model takes to load."
          action: Read its log; weir size tells whether the model fits.
      - alert: WeirNoReplica
        expr: count by (namespace, fleet) (weir_info) unless on (namespace, fleet) weir_replica_up == 1
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: The gateways have no usable replica.
          action: Check that the replicas are ready and that their DNS name resolves.
      # A full cache is only a problem when requests wait for it.
      - alert: WeirKvPressure
        expr: |
          max by (namespace, fleet, replica) (avg_over_time(weir_replica_kv_usage_ratio[5m])) > 0.9
          and on (namespace, fleet) (
            max_over_time(weir_replica_waiting_requests[5m]) > 0 or max_over_time(weir_queued_requests[5m]) > 0
          )
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The KV cache of {{ $labels.replica }} is {{ $value | humanizePercentage }} full and requests wait."
          action: Use an FP8 cache, a larger tensor-parallel size or more replicas.
      - alert: WeirGatewayDown
        expr: up{job=~".*-gateway", fleet!=""} == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "The gateway {{ $labels.instance }} does not answer."
          action: Read its log.
      - alert: WeirGatewayBusy
        expr: rate(process_cpu_seconds_total[5m]) > 0.8 and on (job, instance) weir_info
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The gateway {{ $labels.instance }} uses {{ $value | humanizePercentage }} of its one core."
          action: Run more gateways.
      - alert: WeirGatewayLagging
        expr: weir_loop_lag_seconds > 0.1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The gateway {{ $labels.instance }} runs up to {{ $value | humanizeDuration }} late, so its TTFT reads too low."
          action: Run more gateways, or raise its CPU limit.
      - alert: WeirConfigNotApplied
        expr: weir_config_last_reload_successful == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "The gateway {{ $labels.instance }} refused its new configuration. The old one is in force, with any key that was revoked."
          action: Fix the error under config.error in /admin/status, which is also in its log.
