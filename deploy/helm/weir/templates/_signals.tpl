{{- /* What an autoscaler asks Prometheus. `weir autoscale` writes the same queries. Each takes (list $ fleet). */}}

{{- define "weir.ownSeries" -}}
{{- printf "namespace=%q,fleet=%q" (first .).Release.Namespace (first .).Release.Name }}
{{- end }}

{{- /* Whether the release's gateways have replicas besides these. */}}
{{- define "weir.sharesGateways" -}}
{{- $root := first . }}
{{- $others := or $root.Values.gateway.config.backends (rest (include "weir.fleets" $root | fromJsonArray)) }}
{{- range $root.Values.gateway.config.pools }}{{ $others = or $others (default dict .).backends }}{{ end }}
{{- if $others }}true{{ end }}
{{- end }}

{{- /* Their pool, if they are all of it. */}}
{{- define "weir.ownPool" -}}
{{- $fleet := last . }}
{{- with $pool := $fleet.pool }}
  {{- $config := (first $).Values.gateway.config }}
  {{- $others := or (default dict (get (default dict $config.pools) $pool)).backends (eq $pool "default") }}
  {{- range include "weir.fleets" (first $) | fromJsonArray }}
    {{- $others = or $others (and (ne .name $fleet.name) (eq (default "" .pool) $pool)) }}
  {{- end }}
  {{- if not $others }}{{ $pool }}{{ end }}
{{- end }}
{{- end }}

{{- /* A matcher for the names that they serve. It is empty if the flags do not tell: too much load is the safer error. */}}
{{- define "weir.servedNames" -}}
{{- $fleet := last . }}
{{- $names := list }}
{{- $naming := false }}
{{- $unknown := contains "$(" $fleet.model }}
{{- range toStrings (default list $fleet.args) }}
  {{- $unknown = or $unknown (regexMatch "^--(enable[-_]lora|config)(=|$)" .) }}
  {{- if hasPrefix "-" . }}{{ $naming = regexMatch "^--served[-_]model[-_]name(=|$)" . }}{{ end }}
  {{- if $naming }}
    {{- $names = append $names (regexReplaceAll "^--[^=]*=?" . "") | compact }}
    {{- $unknown = or $unknown (contains "$(" .) }}
  {{- end }}
{{- end }}
{{- $names = $fleet.autoscaling.models | default (ternary list (default (list $fleet.model) $names) $unknown) }}
{{- if gt (len $names) 1 }}
  {{- $patterns := list }}
  {{- range $names }}{{ $patterns = append $patterns (regexQuoteMeta .) }}{{ end }}
  {{- printf "=~%q" (join "|" $patterns) }}
{{- else if $names }}
  {{- printf "=%q" (first $names) }}
{{- end }}
{{- end }}

{{- define "weir.signal" -}}
{{- $fleet := last . }}
{{- $signal := $fleet.autoscaling.signal }}
{{- $own := include "weir.ownSeries" . }}
{{- $names := include "weir.servedNames" . }}
{{- $pool := include "weir.ownPool" . }}
{{- $engines := print $own (ternary "" (print ",model_name" $names) (empty $names)) }}
{{- if (first .).Values.extraModels }}{{ $engines = printf "%s,job=%q" $engines $fleet.name }}{{ end }}
{{- if eq $signal "waiting" }}
  {{- printf "sum(vllm:num_requests_waiting{%s})" $engines }}
{{- else if eq $signal "kv" }}
  {{- printf "sum(vllm:kv_cache_usage_perc{%s})" $engines }}
{{- else if $pool }}
  {{- printf "sum(weir_pool_%s{%s,pool=%q})" (ternary "demand_replicas" "inflight_requests" (eq $signal "demand")) $own $pool }}
{{- else if eq $signal "demand" }}
  {{- printf "sum(weir_demand_replicas{%s%s})" $own (ternary "" (print ",model" $names) (empty $names)) }}
{{- else if include "weir.sharesGateways" . }}
  {{- /* This series names no model, but its replica is a target whose series do. */}}
  {{- printf `sum(label_replace(weir_inflight_requests{%s}, "instance", "$1", "replica", "https?://([^#]*).*") and on (instance) vllm:num_requests_running{%s})` $own $engines }}
{{- else }}
  {{- printf "sum(weir_inflight_requests{%s})" $own }}
{{- end }}
{{- end }}

{{- /*
Not empty while a signal may read too low. Within the last minute, which the demand gauge needs to fill, a target
failed a scrape, appeared, vanished, went unscraped or restarted; or a gateway had a replica down, or had none.
*/}}
{{- define "weir.doubts" -}}
{{- $own := printf "{%s}" (include "weir.ownSeries" .) }}
{{- $now := now }}
{{- $interval := sub (unixEpoch (dateModify (first .).Values.monitoring.interval $now)) (unixEpoch $now) }}
{{- $window := max 60 (mul 4 $interval) }}
{{- join " or " (list
  (printf "min_over_time(up%s[%ds]) == 0" $own $window)
  (printf "(up%s unless up%s offset %ds)" $own $own $window)
  (printf "(last_over_time(up%s[%ds]) unless up%s)" $own (mul 2 $window) $own)
  (printf "time() - timestamp(up%s) > %d" $own (div (mul 3 $window) 4))
  (printf "(time() - process_start_time_seconds%s < %d and on (job, instance) up%s)" $own $window $own)
  (printf "(min_over_time(weir_replica_up%s[%ds]) == 0 unless weir_replica_draining%s == 1)" $own $window $own)
  (printf "(weir_info%s unless on (instance) (weir_replica_up%s and on (instance) weir_replica_up%s offset %ds))" $own $own $own $window)
) }}
{{- end }}
