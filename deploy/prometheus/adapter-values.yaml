# Values for the prometheus-adapter chart. They offer the recorded autoscaling signals to a HorizontalPodAutoscaler:
# weir:demand_replicas:sum becomes the external metric weir_demand_replicas, and so on. KEDA needs none of this.
rules:
  external:
    - seriesQuery: '{__name__=~"weir:.*:sum"}'
      resources:
        overrides:
          namespace: {resource: namespace}
      name: {matches: "^weir:(.*):sum$", as: "weir_${1}"}
      # Prometheus would offer a rule's last value for five minutes after it stopped evaluating it.
      metricsQuery: sum(<<.Series>>{<<.LabelMatchers>>} and time() - timestamp(<<.Series>>{<<.LabelMatchers>>}) < 90)
