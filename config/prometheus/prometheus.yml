global:
  scrape_interval: 5s
  evaluation_interval: 15s

rule_files:
  - alerts.yml

scrape_configs:
  - job_name: rushlight
    static_configs:
      - targets: ["rushlight:8000"] # its name in compose.yaml; on one machine, 127.0.0.1:8000
    # For Ray Serve, whose nodes are the targets. Ray puts its own prefix on each name.
    metric_relabel_configs:
      - source_labels: [__name__]
        regex: ray_(rushlight_.*)
        target_label: __name__
