# A whole configuration for a Prometheus on the Spark itself. To add to your own, copy the two entries.
global:
  scrape_interval: 15s
  evaluation_interval: 15s

rule_files:
  - rules.yml

scrape_configs:
  # The rules and the dashboard expect this name.
  - job_name: spark-agent
    static_configs:
      - targets: ["127.0.0.1:9477"]
