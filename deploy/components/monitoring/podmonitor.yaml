# Only the head: every proxy would answer with the same router's numbers, and sums would count them again.
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: lapstrake
  labels:
    release: prometheus  # the name of your kube-prometheus-stack release
spec:
  selector:
    matchLabels:
      app.kubernetes.io/part-of: lapstrake
      ray.io/node-type: head
  podMetricsEndpoints:
    - port: serve
      path: /metrics
      interval: 15s
      authorization:
        credentials: {name: lapstrake, key: api_key}
      relabelings:
        - {action: replace, targetLabel: job, replacement: lapstrake}
