apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - ../base
  - rayservice.yaml
patches:
  - target: {kind: PersistentVolumeClaim}
    patch: |
      - {op: replace, path: /spec/resources/requests/storage, value: 300Gi}
