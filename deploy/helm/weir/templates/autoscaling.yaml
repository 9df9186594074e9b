{{- with .Values.autoscaling }}
{{- if and .enabled $.Values.vllm.enabled }}
{{- if gt (int .minReplicas) (int .maxReplicas) }}{{ fail "autoscaling.minReplicas is above maxReplicas" }}{{ end }}
{{- /* For each signal: the series in Prometheus, and its name in Kubernetes' external metrics. */}}
{{- $signal := get (dict
  "demand" (list "weir_demand_replicas" "weir_demand_replicas")
  "inflight" (list "weir_inflight_requests" "weir_inflight_requests")
  "waiting" (list "vllm:num_requests_waiting" "weir_vllm_waiting")
  "kv" (list "vllm:kv_cache_usage_perc" "weir_vllm_kv_usage")
) .signal }}
{{- if eq .kind "keda" }}
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata:
  {{- include "weir.metadata" (list $ "vllm") | nindent 2 }}
spec:
  scaleTargetRef: {name: {{ $.Release.Name }}-vllm}
  minReplicaCount: {{ .minReplicas }}
  maxReplicaCount: {{ .maxReplicas }}
  advanced:
    horizontalPodAutoscalerConfig:
      behavior:
        scaleDown: {stabilizationWindowSeconds: {{ .scaleDownWindowSeconds }}}
  triggers:
    - type: prometheus
      metricType: AverageValue
      metadata:
        serverAddress: {{ quote .prometheusAddress }}
        query: {{ .query | default (printf "sum(%s{namespace=%q,fleet=%q})" (first $signal) $.Release.Namespace $.Release.Name) | quote }}
        threshold: {{ quote .threshold }}
        ignoreNullValues: "false"  # a failed scrape must not read as no load
{{- else }}
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  {{- include "weir.metadata" (list $ "vllm") | nindent 2 }}
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: {{ $.Release.Name }}-vllm}
  minReplicas: {{ .minReplicas }}
  maxReplicas: {{ .maxReplicas }}
  behavior:
    scaleDown: {stabilizationWindowSeconds: {{ .scaleDownWindowSeconds }}}
  metrics:
    - type: External
      external:
        metric:
          name: {{ last $signal }}
          selector:
            matchLabels: {fleet: {{ quote $.Release.Name }}}
        target: {type: AverageValue, averageValue: {{ quote .threshold }}}
{{- end }}
{{- end }}
{{- end }}
