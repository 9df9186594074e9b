# From weir autoscale (simulated). A fixed fleet of 1 replica suffices for this load. To follow growth, scale on demand gauge at 0.865 per replica, with a minimum of 1 and a scale-down window of 300 s: 100% attainment on 0.00833 GPU-hours.
autoscaling:
  enabled: true
  signal: demand
  threshold: 0.865
  minReplicas: 1
  maxReplicas: 3
  scaleDownWindowSeconds: 300
  prometheusAddress: http://prometheus-operated.monitoring.svc:9090
