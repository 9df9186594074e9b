{{- /*
An autoscaler gets two metrics, of which one is absent while the signal is in doubt. With a metric missing, Kubernetes
scales up on the other, and never down.
*/}}
{{- range $fleet := include "weir.fleets" . | fromJsonArray }}
{{- $self := list $ $fleet.component }}
{{- $signal := include "weir.signal" (list $ $fleet) }}
{{- with $fleet.autoscaling }}
{{- if .enabled }}
{{- if gt (int .minReplicas) (int .maxReplicas) }}{{ fail "autoscaling.minReplicas is above maxReplicas" }}{{ end }}
{{- if eq .kind "keda" }}
{{- if and (include "weir.connected" $) (not ($.Capabilities.APIVersions.Has "keda.sh/v1alpha1")) }}
  {{- fail "this cluster has no KEDA; install it, or set autoscaling.kind=hpa for prometheus-adapter" }}
{{- end }}
{{- $sure := printf "%s unless on () (%s)" $signal (include "weir.doubts" (list $ $fleet)) }}
---
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata:
  {{- include "weir.metadata" $self | nindent 2 }}
spec:
  scaleTargetRef: {name: {{ $fleet.name }}}
  minReplicaCount: {{ .minReplicas }}
  maxReplicaCount: {{ .maxReplicas }}
  advanced:
    horizontalPodAutoscalerConfig:
      behavior:
        scaleDown: {stabilizationWindowSeconds: {{ .scaleDownWindowSeconds }}}
  triggers:
    {{- range ternary (list $sure $signal) (list .query) (empty .query) }}
    - type: prometheus
      metricType: AverageValue
      metadata:
        serverAddress: {{ quote $fleet.autoscaling.prometheusAddress }}
        query: {{ quote . }}
        threshold: {{ quote $fleet.autoscaling.threshold }}
        ignoreNullValues: "false"  # no result must not read as no load
    {{- end }}
{{- else }}
{{- $metric := get (dict "demand" "weir_demand_replicas" "inflight" "weir_inflight_requests" "waiting" "weir_vllm_waiting" "kv" "weir_vllm_kv_usage") .signal }}
{{- $labels := dict "fleet" $.Release.Name }}
{{- if and (include "weir.sharesGateways" (list $ $fleet)) (include "weir.monitored" (list $ "PrometheusRule" (or $.Values.monitoring.rules "auto"))) }}
{{- /* The shared rules sum over a release, and an HPA's selector cannot hold a model's name. */}}
{{- $metric = "weir_deployment_signal" }}
{{- $_ := set $labels "deployment" $fleet.name }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  {{- include "weir.metadata" $self | nindent 2 }}
    {{- with $.Values.monitoring.labels }}{{ toYaml . | nindent 4 }}{{ end }}
spec:
  groups:
    - name: weir.signal
      rules:
        - record: weir:deployment_signal:sum
          expr: {{ quote $signal }}
          labels: {{ merge (dict "namespace" $.Release.Namespace) $labels | toJson }}
{{- end }}
---
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  {{- include "weir.metadata" $self | nindent 2 }}
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: {{ $fleet.name }}}
  minReplicas: {{ .minReplicas }}
  maxReplicas: {{ .maxReplicas }}
  behavior:
    scaleDown: {stabilizationWindowSeconds: {{ .scaleDownWindowSeconds }}}
  metrics:
    {{- range list (list $metric $labels) (list "weir_steady" (pick $labels "fleet")) }}
    - type: External
      external:
        metric:
          name: {{ first . }}
          selector:
            matchLabels: {{ toJson (last .) }}
        target: {type: AverageValue, averageValue: {{ quote $fleet.autoscaling.threshold }}}
    {{- end }}
{{- end }}
{{- end }}
{{- end }}
{{- end }}
