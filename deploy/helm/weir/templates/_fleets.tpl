{{- /*
`helm upgrade --reuse-values` keeps the defaults of the chart that was installed, so a value that was added since 0.1.0
has its default in the templates too.
*/}}

{{- /* As a JSON list: `vllm` and each of `extraModels`, with `component`, `name` and its own `autoscaling`. */}}
{{- define "weir.fleets" -}}
{{- $fleets := list }}
{{- if .Values.vllm.enabled }}
  {{- $fleets = list (merge (dict "component" "vllm" "autoscaling" .Values.autoscaling) .Values.vllm) }}
{{- end }}
{{- range $name, $own := .Values.extraModels }}
  {{- $fleet := omit $.Values.vllm "enabled" "args" "pool" }}
  {{- $scaling := omit $.Values.autoscaling "query" "models" }}
  {{- range $key, $value := $own }}{{ $_ := set $fleet $key $value }}{{ end }}
  {{- range $key, $value := $own.autoscaling }}{{ $_ := set $scaling $key $value }}{{ end }}
  {{- $image := merge dict (default dict $own.image) $.Values.vllm.image }}
  {{- $fleets = append $fleets (merge (dict "component" (print $name "-vllm") "autoscaling" $scaling) (set (omit $fleet "autoscaling") "image" $image)) }}
{{- end }}
{{- range $fleets }}{{ $_ := set . "name" (print $.Release.Name "-" .component) }}{{ end }}
{{- toJson $fleets }}
{{- end }}

{{- /* The rest take (list $ fleet). */}}

{{- /*
A field that leaves the manifest is reset, and `replicas` to 1. So under an autoscaler it repeats the live count.
Without a cluster to ask it is left out, since each apply would otherwise undo the autoscaler's work.
*/}}
{{- define "weir.replicas" -}}
{{- $root := first . }}
{{- with last . }}
  {{- if not .autoscaling.enabled }}
    {{- int .replicas }}
  {{- else if include "weir.connected" $root }}
    {{- $live := lookup "apps/v1" "Deployment" $root.Release.Namespace .name }}
    {{- /* No autoscaler raises a count of 0. */}}
    {{- dig "spec" "replicas" 0 $live | default (max .autoscaling.minReplicas (min .replicas .autoscaling.maxReplicas)) }}
  {{- end }}
{{- end }}
{{- end }}

{{- define "weir.mayBeAlone" -}}
{{- with last . }}{{ if eq 1 (int (ternary .autoscaling.minReplicas .replicas (eq true .autoscaling.enabled))) }}true{{ end }}{{ end }}
{{- end }}

{{- /* With no GPU to spare a rollout must stop a pod first, but never the only one, unless that is asked for. */}}
{{- define "weir.rollingUpdate" -}}
{{- $rolling := dict "maxSurge" 1 }}
{{- range $key, $value := (last .).rollingUpdate }}{{ $_ := set $rolling $key $value }}{{ end }}
{{- if not (hasKey $rolling "maxUnavailable") }}
  {{- $surges := not (has (toString $rolling.maxSurge) (list "0" "0%")) }}
  {{- $_ := set $rolling "maxUnavailable" (ternary 0 1 (and $surges (not (empty (include "weir.mayBeAlone" .))))) }}
{{- end }}
{{- toJson $rolling }}
{{- end }}
