# Prometheus and Grafana beside a local server: `docker compose -f dashboards/compose.yaml up`.
# They use the host's network to reach a server on loopback, and listen only on loopback themselves.
name: lapstrake-monitoring
services:
  prometheus:
    image: prom/prometheus:v3.5.0
    network_mode: host
    command:
      - --config.file=/etc/prometheus/prometheus.yaml
      - --storage.tsdb.path=/prometheus
      - --web.listen-address=127.0.0.1:9090
    configs:
      - {source: api_key, target: /etc/prometheus/api_key}
    volumes:
      - ./prometheus.yaml:/etc/prometheus/prometheus.yaml:ro
      - ./alerts.yaml:/etc/prometheus/alerts.yaml:ro
      - prometheus:/prometheus
  grafana:
    image: grafana/grafana:11.6.0
    network_mode: host
    environment:
      GF_SERVER_HTTP_ADDR: 127.0.0.1
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/dashboards/lapstrake.json
    volumes:
      - ./provisioning:/etc/grafana/provisioning:ro
      - ./lapstrake.json:/etc/grafana/dashboards/lapstrake.json:ro
configs:
  api_key:
    content: ${LAPSTRAKE_API_KEY:-none}  # a server without a key ignores it
volumes:
  prometheus:
