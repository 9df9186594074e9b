{{- range include "weir.fleets" . | fromJsonArray }}
{{- $self := list $ .component }}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "weir.metadata" $self | nindent 2 }}
spec:
  {{- with include "weir.replicas" (list $ .) }}
  replicas: {{ . }}
  {{- end }}
  # An old pod stays until the new one is in cached DNS answers (30 s) and the gateways have probed it.
  minReadySeconds: 35
  progressDeadlineSeconds: {{ add .startupSeconds 600 }}
  strategy:
    rollingUpdate: {{ include "weir.rollingUpdate" (list $ .) }}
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
      terminationGracePeriodSeconds: {{ add 45 .drainSeconds 15 }}
      nodeSelector: {{ toJson .nodeSelector }}
      tolerations: {{ toJson .tolerations }}
      {{- with .runtimeClassName }}
      runtimeClassName: {{ quote . }}
      {{- end }}
      containers:
        - name: vllm
          image: {{ printf "%s:%s" .image.repository (include "weir.text" .image.tag) | quote }}
          command: [vllm, serve]
          args:
            - {{ quote .model }}
            - --port=8000
            - --tensor-parallel-size={{ .tensorParallelSize }}
            # Without this, SIGTERM leaves streams open and silent.
            - --shutdown-timeout={{ .drainSeconds }}
            - --enable-prompt-tokens-details
            - --disable-uvicorn-access-log
            {{- range .args }}
            - {{ include "weir.text" . | quote }}
            {{- end }}
          env: {{ toJson .env }}
          {{- with .existingSecret }}
          envFrom: [{secretRef: {name: {{ quote . }}}}]
          {{- end }}
          ports: [{name: http, containerPort: 8000}]
          startupProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: {{ div (add .startupSeconds 9) 10 }}
          livenessProbe:
            {{- if eq .livenessPath "/health_generate" }}
            exec: {command: [python3, -c, {{ $.Files.Get "files/alive.py" | quote }}, "8000"]}
            {{- else }}
            httpGet: {path: {{ quote .livenessPath }}, port: http}
            {{- end }}
            periodSeconds: 30
            timeoutSeconds: 25
            failureThreshold: 4
          readinessProbe:
            httpGet: {path: /health, port: http}
            timeoutSeconds: 5
          lifecycle:
            # The pod keeps serving until it has left cached DNS answers (30 s) and the gateways have looked again.
            preStop: {exec: {command: [sleep, "45"]}}
          resources: {{ merge (dict "limits" (dict .gpuResource .tensorParallelSize)) .resources | toJson }}
          volumeMounts:
            - {name: shm, mountPath: /dev/shm}
            - {name: cache, mountPath: /root/.cache}
      volumes:
        - {name: shm, emptyDir: {medium: Memory, sizeLimit: {{ quote .sharedMemory }}}}
        {{- if .cacheClaim }}
        - {name: cache, persistentVolumeClaim: {claimName: {{ quote .cacheClaim }}}}
        {{- else if .cacheHostPath }}
        - {name: cache, hostPath: {path: {{ quote .cacheHostPath }}, type: DirectoryOrCreate}}
        {{- else }}
        - {name: cache, emptyDir: {}}
        {{- end }}
---
apiVersion: v1
kind: Service
metadata:
  {{- include "weir.metadata" $self | nindent 2 }}
spec:
  clusterIP: None  # one DNS record for each ready pod
  selector:
    {{- include "weir.selector" $self | nindent 4 }}
  ports: [{name: http, port: 8000, targetPort: http}]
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
