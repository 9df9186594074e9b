global:
  scrape_interval: 15s
  evaluation_interval: 15s
rule_files: [rules.yaml]
scrape_configs:
  - job_name: weir-gateway
    static_configs: [{targets: ["gateway:8080"]}]
    relabel_configs: [{target_label: fleet, replacement: weir}]
  - job_name: weir-vllm
    dns_sd_configs: [{names: [vllm], type: A, port: 8000}]
    relabel_configs: [{target_label: fleet, replacement: weir}]
