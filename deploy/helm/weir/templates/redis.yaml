{{- $self := list $ "redis" }}
{{- with .Values.redis }}
{{- if .enabled }}
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "weir.metadata" $self | nindent 2 }}
spec:
  replicas: 1
  # Two at once would split the gateways; with none, they carry on from scraped load.
  strategy: {type: Recreate}
  selector:
    matchLabels:
      {{- include "weir.selector" $self | nindent 6 }}
  template:
    metadata:
      labels:
        {{- include "weir.selector" $self | nindent 8 }}
    spec:
      {{- include "weir.podDefaults" $ | nindent 6 }}
      containers:
        - name: redis
          image: {{ printf "%s:%v" .image.repository .image.tag | quote }}
          args: [redis-server, --save, ""]
          ports: [{name: redis, containerPort: 6379}]
          readinessProbe:
            tcpSocket: {port: redis}
          resources: {{ toJson .resources }}
          securityContext:
            {{- include "weir.unprivileged" $ | nindent 12 }}
---
apiVersion: v1
kind: Service
metadata:
  {{- include "weir.metadata" $self | nindent 2 }}
spec:
  selector:
    {{- include "weir.selector" $self | nindent 4 }}
  ports: [{name: redis, port: 6379, targetPort: redis}]
{{- end }}
{{- end }}
