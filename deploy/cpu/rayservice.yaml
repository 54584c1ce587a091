# The default model on CPUs: two overlapping ranges, each held twice.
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
          model: ibm-granite/granite-3.1-1b-a400m-instruct
          router:
            label_selector: {lapstrake/role: router}
          shards:
            - layers: 0-14
              replicas: 2
              max_replicas_per_node: 1
              label_selector: {lapstrake/layers: 0-14}
              device: cpu
              num_cpus: 2
              cache_gib: 1
            - layers: 10-23
              replicas: 2
              max_replicas_per_node: 1
              label_selector: {lapstrake/layers: 10-23}
              device: cpu
              num_cpus: 2
              cache_gib: 1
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
              image: lapstrake:cpu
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
                limits: {cpu: "2", memory: 8Gi}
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
      - groupName: layers-0-14
        replicas: 2
        minReplicas: 2
        maxReplicas: 2
        labels: {lapstrake/layers: 0-14}
        template: &worker
          metadata:
            labels: {app.kubernetes.io/part-of: lapstrake}
          spec:
            automountServiceAccountToken: false
            securityContext: *pod-security
            tolerations:
              - {key: lapstrake/preemptible, operator: Exists}
            affinity:
              podAntiAffinity:
                # Only preferred, so that a cluster of one machine can try it.
                preferredDuringSchedulingIgnoredDuringExecution:
                  - weight: 100
                    podAffinityTerm:
                      topologyKey: kubernetes.io/hostname
                      labelSelector: {matchLabels: {ray.io/node-type: worker}}
                      matchLabelKeys: [ray.io/cluster, ray.io/group]
            containers:
              - name: ray
                image: lapstrake:cpu
                securityContext: *container-security
                env:
                  - *hub-token
                resources:
                  limits: {cpu: "2", memory: 6Gi}
                volumeMounts: *mounts
                # KubeRay's own readiness probe waits for a proxy here. Its liveness probes stay.
                readinessProbe:
                  httpGet: {path: /api/local_raylet_healthz, port: 52365}
                  periodSeconds: 5
                  timeoutSeconds: 5
            volumes: *volumes
      - groupName: layers-10-23
        replicas: 2
        minReplicas: 2
        maxReplicas: 2
        labels: {lapstrake/layers: 10-23}
        template: *worker
