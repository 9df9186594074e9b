{{/* Both take (list $ "component"). */}}
{{- define "weir.selector" -}}
app.kubernetes.io/name: weir
app.kubernetes.io/instance: {{ (first .).Release.Name | quote }}
app.kubernetes.io/component: {{ last . }}
{{- end }}

{{- define "weir.metadata" -}}
name: {{ (first .).Release.Name }}-{{ last . }}
namespace: {{ (first .).Release.Namespace | quote }}
labels:
  {{- include "weir.selector" . | nindent 2 }}
  app.kubernetes.io/managed-by: {{ (first .).Release.Service }}
{{- end }}

{{- define "weir.podDefaults" -}}
automountServiceAccountToken: false
# Service links would define variables such as VLLM_PORT, which vLLM reads as its own settings.
enableServiceLinks: false
imagePullSecrets: {{ toJson .Values.imagePullSecrets }}
{{- end }}

{{- define "weir.unprivileged" -}}
runAsNonRoot: true
runAsUser: 65532
readOnlyRootFilesystem: true
allowPrivilegeEscalation: false
capabilities: {drop: [ALL]}
seccompProfile: {type: RuntimeDefault}
{{- end }}

{{- /* A number in a values file is a float, which prints as 2.0260102e+07. */}}
{{- define "weir.text" -}}
{{ kindIs "string" . | ternary . (toJson .) }}
{{- end }}

{{- /* Of a Kubernetes quantity, or of a size as weir writes it. 0 if it is neither. */}}
{{- define "weir.bytes" -}}
{{- $text := include "weir.text" . | nospace | upper | trimSuffix "B" }}
{{- $unit := regexFind "[A-Z]*$" $text }}
{{- $units := dict "" 1 "K" 1e3 "M" 1e6 "G" 1e9 "T" 1e12 "KI" 0x400 "MI" 0x100000 "GI" 0x40000000 "TI" 0x10000000000 }}
{{- mulf (float64 (trimSuffix $unit $text)) (default 0 (get $units $unit)) | int64 }}
{{- end }}

{{- /* Whether a cluster is there to ask. Only a cluster lists kinds; `helm template` knows of groups alone. */}}
{{- define "weir.connected" -}}
{{- if .Capabilities.APIVersions.Has "apps/v1/Deployment" }}true{{ end }}
{{- end }}

{{- /* Whether to make an object of the Prometheus Operator's. Takes (list $ kind setting). */}}
{{- define "weir.monitored" -}}
{{- $apis := (first .).Capabilities.APIVersions }}
{{- $group := and ($apis.Has "monitoring.coreos.com/v1") (not (include "weir.connected" (first .))) }}
{{- $defined := or $group ($apis.Has (print "monitoring.coreos.com/v1/" (index . 1))) }}
{{- if ternary $defined (last .) (eq (toString (last .)) "auto") }}true{{ end }}
{{- end }}
