# Qwen3-235B-A22B in FP8 on eight 80 GB GPUs in two or more machines: four overlapping ranges, each held twice.
# It needs the Secret `lapstrake`, and takes traffic at lapstrake-head-svc:8000. See docs/deployment.md.
apiVersion: ray.io/v1
kind: RayService
metadata:
  name: lapstrake
spec:
  serveConfigV2: |
    # A stream ends with its proxy, so none runs beside a shard.
    proxy_location: HeadOnly
    http_options: {host: 0.0.0.0, port: 8000}
    applications:
      - name: lapstrake
        import_path: lapstrake:build
        args:
          model: Qwen/Qwen3-235B-A22B-Instruct-2507-FP8
          max_model_len: 32768
          router:
            label_selector: {lapstrake/role: router}
          shards:
            - layers: 0-25
              replicas: 2
              max_replicas_per_node: 1
              label_selector: {lapstrake/layers: 0-25}
              device: cuda
              num_gpus: 1
            - layers: 23-48
              replicas: 2
              max_replicas_per_node: 1
              label_selector: {lapstrake/layers: 23-48}
              device: cuda
              num_gpus: 1
            - layers: 45-70
              replicas: 2
              max_replicas_per_node: 1
              label_selector: {lapstrake/layers: 45-70}
              device: cuda
              num_gpus: 1
            - layers: 68-93
              replicas: 2
              max_replicas_per_node: 1
              label_selector: {lapstrake/layers: 68-93}
              device: cuda
              num_gpus: 1
  rayClusterConfig:
    rayVersion: 2.61.0
    authOptions: {mode: token, secretName: lapstrake}
    # The proxy, the front end and the router. With no tolerations, it stays off tainted preemptible nodes.
    headGroupSpec:
      labels: {lapstrake/role: router}
      rayStartParams: {num-cpus: "0"}
      template:
        metadata:
          labels: {app.kubernetes.io/part-of: lapstrake}
          annotations: {cluster-autoscaler.kubernetes.io/safe-to-evict: "false"}
        spec:
          automountServiceAccountToken: false
          securityContext: &pod-security
            runAsNonRoot: true
            runAsUser: 1000
            fsGroup: 1000
            fsGroupChangePolicy: OnRootMismatch
            seccompProfile: {type: RuntimeDefault}
          containers:
            - name: ray
              image: lapstrake:cuda
              securityContext: &container-security
                allowPrivilegeEscalation: false
                capabilities: {drop: [ALL]}
              ports:
                - {name: gcs-server, containerPort: 6379}
                - {name: dashboard, containerPort: 8265}
                - {name: serve, containerPort: 8000}
              env:
                - name: LAPSTRAKE_API_KEY
                  valueFrom: {secretKeyRef: {name: lapstrake, key: api_key}}
                - name: LAPSTRAKE_ADMIN_KEY
                  valueFrom: {secretKeyRef: {name: lapstrake, key: admin_key, optional: true}}
                - &hub-token
                  name: HF_TOKEN
                  valueFrom: {secretKeyRef: {name: lapstrake, key: hf_token, optional: true}}
              resources:
                limits: {cpu: "4", memory: 16Gi}
              volumeMounts: &mounts
                - {name: models, mountPath: /models}
                - {name: shared-mem, mountPath: /dev/shm}
          volumes: &volumes
            - name: models
              persistentVolumeClaim: {claimName: lapstrake-models}
            - name: shared-mem  # Ray's object store, which carries the activations
              emptyDir: {medium: Memory}
    # A group for each range, and a pod for each copy.
    workerGroupSpecs:
      - groupName: layers-0-25
        replicas: 2
        minReplicas: 2
        maxReplicas: 2
        labels: {lapstrake/layers: 0-25}
        template: &worker
          metadata:
            labels: {app.kubernetes.io/part-of: lapstrake}
          spec:
            automountServiceAccountToken: false
            securityContext: *pod-security
            tolerations:
              - {key: lapstrake/preemptible, operator: Exists}
              - {key: nvidia.com/gpu, operator: Exists}
            affinity:
              podAntiAffinity:
                # The copies of a range never share a machine.
                requiredDuringSchedulingIgnoredDuringExecution:
                  - topologyKey: kubernetes.io/hostname
                    labelSelector: {matchLabels: {ray.io/node-type: worker}}
                    matchLabelKeys: [ray.io/cluster, ray.io/group]
            containers:
              - name: ray
                image: lapstrake:cuda
                securityContext: *container-security
                env:
                  - *hub-token
                resources:
                  limits: {cpu: "8", memory: 48Gi, nvidia.com/gpu: "1"}
                volumeMounts: *mounts
                # KubeRay's own readiness probe waits for a proxy here. Its liveness probes stay.
                readinessProbe:
                  httpGet: {path: /api/local_raylet_healthz, port: 52365}
                  periodSeconds: 5
                  timeoutSeconds: 5
            volumes: *volumes
      - groupName: layers-23-48
        replicas: 2
        minReplicas: 2
        maxReplicas: 2
        labels: {lapstrake/layers: 23-48}
        template: *worker
      - groupName: layers-45-70
        replicas: 2
        minReplicas: 2
        maxReplicas: 2
        labels: {lapstrake/layers: 45-70}
        template: *worker
      - groupName: layers-68-93
        replicas: 2
        minReplicas: 2
        maxReplicas: 2
        labels: {lapstrake/layers: 68-93}
        template: *worker
