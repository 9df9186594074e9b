{{- with .Values.monitoring }}
{{- if include "weir.monitored" (list $ "ServiceMonitor" .serviceMonitor) }}
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  {{- include "weir.metadata" (list $ "metrics") | nindent 2 }}
    {{- with .labels }}{{ toYaml . | nindent 4 }}{{ end }}
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: weir
      app.kubernetes.io/instance: {{ quote $.Release.Name }}
  endpoints:
    - port: http  # the gateways' and the replicas'
      path: /metrics
      interval: {{ quote .interval }}
      relabelings:
        - {action: replace, targetLabel: fleet, replacement: {{ quote $.Release.Name }}}
{{- end }}
{{- if include "weir.monitored" (list $ "PrometheusRule" .rules) }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  {{- include "weir.metadata" (list $ "rules") | nindent 2 }}
    {{- with .labels }}{{ toYaml . | nindent 4 }}{{ end }}
spec:
  {{- $.Files.Get "files/rules.yaml" | replace "vector(0.95)" (printf "vector(%v)" .attainmentTarget) | nindent 2 }}
{{- end }}
{{- if .dashboard }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "weir.metadata" (list $ "dashboard") | nindent 2 }}
    grafana_dashboard: "1"
data:
  weir.json: |
    {{- $.Files.Get "files/dashboard.json" | nindent 4 }}
{{- end }}
{{- end }}
