global:
  scrape_interval: 5s
  evaluation_interval: 15s
rule_files: [alerts.yaml]
scrape_configs:
  # One target: every proxy answers with the same router's numbers.
  - job_name: lapstrake
    authorization: {credentials_file: api_key}
    static_configs:
      - targets: ["127.0.0.1:8000"]
