# Keeps Ray's control store in your Redis, so that the shards keep their weights while the head pod restarts.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
patches:
  - target: {kind: RayService}
    patch: |
      - op: add
        path: /spec/rayClusterConfig/gcsFaultToleranceOptions
        value:
          redisAddress: redis:6379
          redisPassword:
            valueFrom: {secretKeyRef: {name: lapstrake, key: redis_password}}
