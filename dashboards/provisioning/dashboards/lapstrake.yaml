apiVersion: 1
providers:
  - name: lapstrake
    type: file
    options: {path: /etc/grafana/dashboards}
