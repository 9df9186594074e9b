{{- $components := ternary (list "redis") list (eq true .Values.redis.enabled) }}
{{- range include "weir.fleets" . | fromJsonArray }}{{ $components = append $components .component }}{{ end }}
{{- range $component := $components }}
{{- if $.Values.networkPolicy.enabled }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  {{- include "weir.metadata" (list $ $component) | nindent 2 }}
spec:
  podSelector:
    matchLabels:
      {{- include "weir.selector" (list $ $component) | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels:
              {{- include "weir.selector" (list $ "gateway") | nindent 14 }}
        {{- if ne $component "redis" }}
        {{- range $.Values.networkPolicy.otherReleases }}
        - podSelector:
            matchLabels:
              {{- include "weir.selector" (list (dict "Release" (dict "Name" .)) "gateway") | nindent 14 }}
        {{- end }}
        - namespaceSelector:
            matchLabels: {kubernetes.io/metadata.name: {{ quote $.Values.networkPolicy.monitoringNamespace }}}
        {{- end }}
{{- end }}
{{- end }}
