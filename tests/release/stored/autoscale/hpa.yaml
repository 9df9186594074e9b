# From weir autoscale (simulated). A fixed fleet of 1 replica suffices for this load. To follow growth, scale on demand gauge at 0.865 per replica, with a minimum of 1 and a scale-down window of 300 s: 100% attainment on 0.00833 GPU-hours.
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: weir-vllm
spec:
  scaleTargetRef:
    apiVersion: apps/v1
    kind: Deployment
    name: weir-vllm
  minReplicas: 1
  maxReplicas: 3
  behavior:
    scaleDown:
      stabilizationWindowSeconds: 300
  metrics:
  - type: External
    external:
      metric:
        name: weir_demand_replicas
      target:
        type: AverageValue
        averageValue: '0.865'
