# Generated from alerts.yaml by `python -m dashboards.generate`.
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: lapstrake
  labels:
    release: prometheus  # the name of your kube-prometheus-stack release
spec:
  groups:
    - name: lapstrake
      rules:
        - alert: LapstrakeRouterDown
          expr: up{job="lapstrake"} == 0 or absent(up{job="lapstrake"})
          for: 2m
          labels: {severity: critical}
          annotations:
            summary: The router does not answer Prometheus, or refuses its key.
        - alert: LapstrakeLayersUncovered
          expr: lapstrake_layers_uncovered > 0
          for: 1m
          labels: {severity: critical}
          annotations:
            summary: "No shard serves {{ $value }} layers of {{ $labels.model_name }}. GET /health names them."
        - alert: LapstrakeNoSpareRoute
          expr: lapstrake_layers_without_spare > 0 and lapstrake_layers_uncovered == 0
          for: 10m
          labels: {severity: warning}
          annotations:
            summary: "{{ $value }} layers of {{ $labels.model_name }} are on one shard only."
        - alert: LapstrakeShardDown
          expr: lapstrake_shard_up == 0
          for: 10m
          labels: {severity: warning}
          annotations:
            summary: "The shard {{ $labels.shard }} has not come back."
        - alert: LapstrakeLinkBroken
          expr: lapstrake_links_broken > 0
          for: 1m
          labels: {severity: warning}
          annotations:
            summary: "{{ $value }} links between shards of {{ $labels.model_name }} are broken. GET /v1/shards names them."
        - alert: LapstrakeKernelsLost
          expr: lapstrake_shard_kernels_lost == 1
          for: 1m
          labels: {severity: warning}
          annotations:
            summary: "The shard {{ $labels.shard }} fell back from its kernels, and is slow. Its log says why."
        - alert: LapstrakeConfigRefused
          expr: lapstrake_config_errors > 0
          for: 1m
          labels: {severity: warning}
          annotations:
            summary: "A change of the keys file or of user_config was refused. GET /v1/status says why."
        # Its low point must rise: a burst that drains is no trend.
        - alert: LapstrakeQueueGrowing
          expr: >-
            min_over_time(lapstrake_num_requests_waiting[2m])
            > min_over_time(lapstrake_num_requests_waiting[2m] offset 2m)
          for: 5m
          labels: {severity: warning}
          annotations:
            summary: "Requests for {{ $labels.model_name }} arrive faster than they end."
        # A queue at its limit has stopped growing.
        - alert: LapstrakeQueueFull
          expr: rate(lapstrake_admission_rejections_total[2m]) > 0
          for: 5m
          labels: {severity: warning}
          annotations:
            summary: "Requests for {{ $labels.model_name }} are refused with 429."
