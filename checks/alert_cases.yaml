# For `promtool test rules`.
rule_files: [../dashboards/alerts.yaml]
tests:
  - name: a router that stops answering, and then is no target at all
    interval: 1m
    input_series:
      - {series: 'up{job="lapstrake"}', values: 1 0 1 1 0 0 0 stale}
    alert_rule_test:
      - {alertname: LapstrakeRouterDown, eval_time: 5m}
      - alertname: LapstrakeRouterDown
        eval_time: 6m
        exp_alerts: &router-down
          - exp_labels: {severity: critical, job: lapstrake}
            exp_annotations: {summary: "The router does not answer Prometheus, or refuses its key."}
      - {alertname: LapstrakeRouterDown, eval_time: 15m, exp_alerts: *router-down}

  - name: one copy restarts quickly, then is lost for good, then the other is lost too
    interval: 1m
    input_series:
      - {series: 'lapstrake_shard_up{shard="a"}', values: 1 0 1 0+0x20}
      - {series: 'lapstrake_layers_without_spare{model_name="m"}', values: 0 9 0 9+0x20}
      - {series: 'lapstrake_layers_uncovered{model_name="m"}', values: 0+0x14 9+0x8}
    alert_rule_test:
      - {alertname: LapstrakeShardDown, eval_time: 12m}
      - {alertname: LapstrakeNoSpareRoute, eval_time: 12m}
      - alertname: LapstrakeShardDown
        eval_time: 13m
        exp_alerts:
          - exp_labels: {severity: warning, shard: a}
            exp_annotations: {summary: The shard a has not come back.}
      - alertname: LapstrakeNoSpareRoute
        eval_time: 13m
        exp_alerts:
          - exp_labels: {severity: warning, model_name: m}
            exp_annotations: {summary: 9 layers of m are on one shard only.}
      - {alertname: LapstrakeLayersUncovered, eval_time: 15m}
      - {alertname: LapstrakeNoSpareRoute, eval_time: 16m}
      - alertname: LapstrakeLayersUncovered
        eval_time: 16m
        exp_alerts:
          - exp_labels: {severity: critical, model_name: m}
            exp_annotations: {summary: No shard serves 9 layers of m. GET /health names them.}

  - name: a link breaks for a moment, and then for good
    interval: 1m
    input_series:
      - {series: 'lapstrake_links_broken{model_name="m"}', values: 0 1 0 2+0x4}
    alert_rule_test:
      - {alertname: LapstrakeLinkBroken, eval_time: 3m}
      - alertname: LapstrakeLinkBroken
        eval_time: 4m
        exp_alerts:
          - exp_labels: {severity: warning, model_name: m}
            exp_annotations: {summary: 2 links between shards of m are broken. GET /v1/shards names them.}

  - name: one of two shards starts without its kernels
    interval: 1m
    input_series:
      - {series: 'lapstrake_shard_kernels_lost{shard="a"}', values: 0+0x4}
      - {series: 'lapstrake_shard_kernels_lost{shard="b"}', values: 0 0 1+0x2}
    alert_rule_test:
      - {alertname: LapstrakeKernelsLost, eval_time: 2m}
      - alertname: LapstrakeKernelsLost
        eval_time: 3m
        exp_alerts:
          - exp_labels: {severity: warning, shard: b}
            exp_annotations: {summary: "The shard b fell back from its kernels, and is slow. Its log says why."}

  - name: a keys file is wrong for a moment, and then for good
    interval: 1m
    input_series:
      - {series: 'lapstrake_config_errors{model_name="m"}', values: 0 1 0 1+0x2}
    alert_rule_test:
      - {alertname: LapstrakeConfigRefused, eval_time: 3m}
      - alertname: LapstrakeConfigRefused
        eval_time: 4m
        exp_alerts:
          - exp_labels: {severity: warning, model_name: m}
            exp_annotations: {summary: A change of the keys file or of user_config was refused. GET /v1/status says why.}

  - name: of four queues only one grows, and only one refuses
    interval: 1m
    input_series:
      - {series: 'lapstrake_num_requests_waiting{model_name="growing"}', values: 0+5x12}
      - {series: 'lapstrake_num_requests_waiting{model_name="full"}', values: 40+0x12}
      - {series: 'lapstrake_num_requests_waiting{model_name="draining"}', values: 0+0x3 90-10x8}
      - {series: 'lapstrake_num_requests_waiting{model_name="bursts"}', values: 0 9 0 20 0 40 0 60 0 80 0 99 0}
      - {series: 'lapstrake_admission_rejections_total{model_name="full"}', values: 0+3x12}
      - {series: 'lapstrake_admission_rejections_total{model_name="bursts"}', values: 0+0x9 7+0x2}
    alert_rule_test:
      - alertname: LapstrakeQueueGrowing
        eval_time: 11m
        exp_alerts:
          - exp_labels: {severity: warning, model_name: growing}
            exp_annotations: {summary: Requests for growing arrive faster than they end.}
      - alertname: LapstrakeQueueFull
        eval_time: 11m
        exp_alerts:
          - exp_labels: {severity: warning, model_name: full}
            exp_annotations: {summary: Requests for full are refused with 429.}
