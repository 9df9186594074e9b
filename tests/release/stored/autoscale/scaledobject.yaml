# From weir autoscale (simulated). A fixed fleet of 1 replica suffices for this load. To follow growth, scale on demand gauge at 0.865 per replica, with a minimum of 1 and a scale-down window of 300 s: 100% attainment on 0.00833 GPU-hours.
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata:
  name: weir-vllm
spec:
  scaleTargetRef:
    name: weir-vllm
  minReplicaCount: 1
  maxReplicaCount: 3
  advanced:
    horizontalPodAutoscalerConfig:
      behavior:
        scaleDown:
          stabilizationWindowSeconds: 300
  triggers:
  - type: prometheus
    metricType: AverageValue
    metadata:
      serverAddress: http://prometheus-operated.monitoring.svc:9090
      query: sum(weir_demand_replicas)
      threshold: '0.865'
      ignoreNullValues: 'false'
