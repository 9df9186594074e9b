{{- $config := deepCopy .Values.gateway.config }}
{{- $_ := set $config "host" "0.0.0.0" }}
{{- $_ = set $config "port" 8080 }}
{{- $_ = set $config "grace_period" (printf "%ds" (int .Values.gateway.drainSeconds)) }}
{{- $_ = set $config "state_file" (default "/tmp/weir-state.json" $config.state_file) }}
{{- /* A client's open connection goes on reaching a pod that has left the Service. */}}
{{- if not (hasKey $config "linger") }}{{ $_ = set $config "linger" "2s" }}{{ end }}

{{- /* Helm would merge a default in values.yaml into the user's SLO. A null takes a limit out of the default. */}}
{{- $slo := dig "slo" dict $config }}
{{- if kindIs "invalid" $slo }}
  {{- $_ = set $config "slo" "none" }}
{{- else if and (kindIs "map" $slo) (not (without (values $slo) nil)) }}
  {{- $default := dict "ttft" "1s" "tpot" "50ms" }}
  {{- range keys $slo }}{{ $_ = unset $default . }}{{ end }}
  {{- $_ = set $config "slo" $default }}
{{- end }}

{{- /* Bodies get a quarter of the memory, since each is also copied on its way to a replica. */}}
{{- $limits := default dict $config.limits }}
{{- $memory := include "weir.bytes" (dig "limits" "memory" 0 (default dict .Values.gateway.resources)) | int64 }}
{{- if and $memory (not $limits.max_held_bytes) }}
  {{- $_ = set $config "limits" (set $limits "max_held_bytes" (printf "%dMiB" (max 1 (div $memory 4194304)))) }}
{{- end }}

{{- range include "weir.fleets" . | fromJsonArray }}
  {{- $home := $config }}
  {{- with .pool }}
    {{- $_ = set $config "pools" (default dict $config.pools) }}
    {{- $home = default dict (get $config.pools .) }}
    {{- $_ = set $config.pools . $home }}
  {{- end }}
  {{- $listed := default list $home.backends }}
  {{- $own := printf "dns+http://%s.%s.svc:8000" .name $.Release.Namespace }}
  {{- $_ = set $home "backends" (append (ternary (list $listed) $listed (kindIs "string" $listed)) $own) }}
{{- end }}
{{- if not (or $config.backends $config.pools) }}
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
