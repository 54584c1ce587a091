# The alerts and the dashboard for kube-prometheus-stack, whose Grafana finds ConfigMaps by this label.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - prometheusrule.yaml
configMapGenerator:
  - name: lapstrake-dashboard
    files: [lapstrake.json]
    options:
      disableNameSuffixHash: true
      labels: {grafana_dashboard: "1"}
