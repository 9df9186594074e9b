{{- $self := list $ "gateway" }}
{{- with .Values.gateway }}
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "weir.metadata" $self | nindent 2 }}
spec:
  replicas: {{ .replicas }}
  # A gateway is not ready until a replica is.
  progressDeadlineSeconds: {{ add $.Values.vllm.startupSeconds 600 }}
  # An old pod stays until every node's Service has the new one.
  minReadySeconds: 5
  strategy:
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
  selector:
    matchLabels:
      {{- include "weir.selector" $self | nindent 6 }}
  template:
    metadata:
      labels:
        {{- include "weir.selector" $self | nindent 8 }}
      annotations: {{ toJson .podAnnotations }}
    spec:
      {{- include "weir.podDefaults" $ | nindent 6 }}
      terminationGracePeriodSeconds: {{ add 10 .drainSeconds 10 }}
      nodeSelector: {{ toJson .nodeSelector }}
      tolerations: {{ toJson .tolerations }}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels:
              {{- include "weir.selector" $self | nindent 14 }}
      containers:
        - name: gateway
          image: {{ printf "%s:%s" .image.repository (include "weir.text" (.image.tag | default $.Chart.AppVersion)) | quote }}
          args: [serve, --config, /etc/weir/weir.yaml]
          {{- $env := .env }}
          {{- range $name, $ref := .secretKeys }}
            {{- $env = append $env (dict "name" $name "valueFrom" (dict "secretKeyRef" $ref)) }}
          {{- end }}
          env: {{ toJson $env }}
          {{- with .existingSecret }}
          envFrom: [{secretRef: {name: {{ quote . }}}}]
          {{- end }}
          ports: [{name: http, containerPort: 8080}]
          startupProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 2
            failureThreshold: 30
          livenessProbe:
            httpGet: {path: /health, port: http}
            timeoutSeconds: 5
            failureThreshold: 6
          readinessProbe:
            httpGet: {path: /ready, port: http}
            periodSeconds: 5
            timeoutSeconds: 5
          lifecycle:
            # SIGTERM waits until the Service has stopped sending new connections.
            preStop: {exec: {command: [sleep, "10"]}}
          resources: {{ toJson .resources }}
          securityContext:
            {{- include "weir.unprivileged" $ | nindent 12 }}
          volumeMounts:
            - {name: config, mountPath: /etc/weir, readOnly: true}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - {name: config, configMap: {name: {{ $.Release.Name }}-gateway}}
        - {name: tmp, emptyDir: {}}
---
apiVersion: v1
kind: Service
metadata:
  {{- include "weir.metadata" $self | nindent 2 }}
  annotations: {{ toJson .service.annotations }}
spec:
  type: {{ .service.type }}
  selector:
    {{- include "weir.selector" $self | nindent 4 }}
  ports: [{name: http, port: {{ .service.port }}, targetPort: http}]
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  {{- include "weir.metadata" $self | nindent 2 }}
spec:
  maxUnavailable: 1
  selector:
    matchLabels:
      {{- include "weir.selector" $self | nindent 6 }}
{{- end }}
