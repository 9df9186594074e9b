{{- $config := deepCopy .Values.gateway.config }}
{{- $_ := set $config "host" "0.0.0.0" }}
{{- $_ = set $config "port" 8080 }}
{{- $_ = set $config "grace_period" (printf "%ds" (int .Values.gateway.drainSeconds)) }}
{{- $_ = set $config "state_file" (default "/tmp/weir-state.json" $config.state_file) }}
{{- if .Values.vllm.enabled }}
  {{- $own := printf "dns+http://%s-vllm.%s.svc:8000" .Release.Name .Release.Namespace }}
  {{- $home := $config }}
  {{- with .Values.vllm.pool }}
    {{- $_ = set $config "pools" (default dict $config.pools) }}
    {{- $home = default dict (get $config.pools .) }}
    {{- $_ = set $config.pools . $home }}
  {{- end }}
  {{- $listed := default list $home.backends }}
  {{- $_ = set $home "backends" (append (ternary (list $listed) $listed (kindIs "string" $listed)) $own) }}
{{- else if not (or $config.backends $config.pools) }}
  {{- fail "with vllm.enabled=false, list your replicas in gateway.config.backends or gateway.config.pools" }}
{{- end }}
{{- if and .Values.redis.enabled (not $config.redis) }}
  {{- $_ = set $config "redis" (printf "redis://%s-redis:6379" .Release.Name) }}
{{- end }}
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "weir.metadata" (list $ "gateway") | nindent 2 }}
data:
  weir.yaml: |
    {{- toYaml $config | nindent 4 }}
