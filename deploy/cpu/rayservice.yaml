# Written by deploy/generate.py, as by this command, but with no `revision`:
#   lapstrake plan ibm-granite/granite-3.1-1b-a400m-instruct --device 4xcpu:5GiB --cores 2 --kuberay --output FILE
# It needs the Secret `lapstrake`, and takes traffic at lapstrake-serve-svc:8000. See docs/deployment.md.
apiVersion: ray.io/v1
kind: RayService
metadata: {name: lapstrake}
spec:
  serveConfigV2: |
    proxy_location: HeadOnly
    http_options:
      host: 0.0.0.0
      port: 8000
    applications:
    - name: lapstrake
      import_path: lapstrake:build
      args:
        model: ibm-granite/granite-3.1-1b-a400m-instruct
        max_model_len: 8192
        max_num_seqs: 16
        max_num_batched_tokens: 512
        router:
          label_selector:
            lapstrake/role: router
        weights_archive: /models/weights-archive
        shards:
        - name: machine-1-cpu0
          layers: 0-15
          device: cpu
          cache_gib: 1.188
          label_selector:
            lapstrake/machine: machine-1
        - name: machine-2-cpu0
          layers: 0-15
          device: cpu
          cache_gib: 1.188
          label_selector:
            lapstrake/machine: machine-2
        - name: machine-3-cpu0
          layers: 8-23
          device: cpu
          cache_gib: 1.188
          label_selector:
            lapstrake/machine: machine-3
        - name: machine-4-cpu0
          layers: 8-23
          device: cpu
          cache_gib: 1.188
          label_selector:
            lapstrake/machine: machine-4
  rayClusterDeletionDelaySeconds: 600
  rayClusterConfig:
    rayVersion: 2.61.0
    authOptions: {mode: token, secretName: lapstrake}
    headGroupSpec:
      labels: {lapstrake/role: router}
      rayStartParams: {num-cpus: '0'}
      template:
        metadata:
          labels: {app.kubernetes.io/part-of: lapstrake}
          annotations: {cluster-autoscaler.kubernetes.io/safe-to-evict: 'false'}
        spec:
          automountServiceAccountToken: false
          terminationGracePeriodSeconds: 45
          securityContext:
            runAsNonRoot: true
            runAsUser: 1000
            fsGroup: 1000
            fsGroupChangePolicy: OnRootMismatch
            seccompProfile: {type: RuntimeDefault}
          containers:
          - name: ray
            image: lapstrake:cpu
            securityContext:
              allowPrivilegeEscalation: false
              capabilities:
                drop: [ALL]
            volumeMounts:
            - {name: models, mountPath: /models}
            - {name: shared-mem, mountPath: /dev/shm}
            - {name: hub-token, mountPath: /etc/lapstrake/hub, readOnly: true}
            startupProbe:
              httpGet: {path: /api/healthz, port: 52365}
              periodSeconds: 5
              timeoutSeconds: 5
              failureThreshold: 120
            livenessProbe:
              httpGet: {path: /api/healthz, port: 52365}
              periodSeconds: 5
              timeoutSeconds: 5
              failureThreshold: 12
            readinessProbe:
              httpGet: {path: /api/healthz, port: 52365}
              periodSeconds: 5
              timeoutSeconds: 5
              failureThreshold: 3
            ports:
            - {name: gcs-server, containerPort: 6379}
            - {name: dashboard, containerPort: 8265}
            - {name: serve, containerPort: 8000}
            env:
            - name: LAPSTRAKE_API_KEY
              valueFrom:
                secretKeyRef: {name: lapstrake, key: api_key}
            - name: LAPSTRAKE_ADMIN_KEY
              valueFrom:
                secretKeyRef: {name: lapstrake, key: admin_key, optional: true}
            - {name: HF_HOME, value: /models}
            - {name: HF_TOKEN_PATH, value: /etc/lapstrake/hub/token}
            - {name: NUMBA_CACHE_DIR, value: /models/kernels/numba}
            - {name: TRITON_CACHE_DIR, value: /models/kernels/triton}
            - {name: RAY_SERVE_MAX_PER_REPLICA_RETRY_COUNT, value: '1000000'}
            - {name: RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S, value: '30'}
            resources:
              limits: {cpu: '2', memory: 8Gi}
          volumes:
          - name: models
            persistentVolumeClaim: {claimName: lapstrake-models}
          - name: shared-mem
            emptyDir: {medium: Memory}
          - name: hub-token
            secret:
              secretName: lapstrake
              optional: true
              items:
              - {key: hf_token, path: token}
    workerGroupSpecs:
    - groupName: machine-1
      labels: {lapstrake/machine: machine-1}
      replicas: 1
      minReplicas: 1
      maxReplicas: 1
      template:
        metadata:
          labels: {app.kubernetes.io/part-of: lapstrake}
        spec:
          readinessGates:
          - {conditionType: lapstrake/takes-traffic}
          tolerations:
          - {key: lapstrake/preemptible, operator: Exists}
          affinity:
            podAntiAffinity:
              preferredDuringSchedulingIgnoredDuringExecution:
              - weight: 100
                podAffinityTerm:
                  topologyKey: kubernetes.io/hostname
                  labelSelector:
                    matchLabels: {ray.io/node-type: worker}
                  matchLabelKeys: [ray.io/cluster]
          automountServiceAccountToken: false
          terminationGracePeriodSeconds: 45
          securityContext:
            runAsNonRoot: true
            runAsUser: 1000
            fsGroup: 1000
            fsGroupChangePolicy: OnRootMismatch
            seccompProfile: {type: RuntimeDefault}
          containers:
          - name: ray
            image: lapstrake:cpu
            securityContext:
              allowPrivilegeEscalation: false
              capabilities:
                drop: [ALL]
            volumeMounts:
            - {name: models, mountPath: /models}
            - {name: shared-mem, mountPath: /dev/shm}
            - {name: hub-token, mountPath: /etc/lapstrake/hub, readOnly: true}
            startupProbe:
              httpGet: {path: /api/healthz, port: 52365}
              periodSeconds: 5
              timeoutSeconds: 5
              failureThreshold: 120
            livenessProbe:
              httpGet: {path: /api/healthz, port: 52365}
              periodSeconds: 5
              timeoutSeconds: 5
              failureThreshold: 12
            readinessProbe:
              httpGet: {path: /api/healthz, port: 52365}
              periodSeconds: 5
              timeoutSeconds: 5
              failureThreshold: 3
            resources:
              limits: {memory: 5120Mi, cpu: '2'}
              requests: {cpu: '2'}
            env:
            - {name: HF_HOME, value: /models}
            - {name: HF_TOKEN_PATH, value: /etc/lapstrake/hub/token}
            - {name: NUMBA_CACHE_DIR, value: /models/kernels/numba}
            - {name: TRITON_CACHE_DIR, value: /models/kernels/triton}
            - {name: RAY_SERVE_MAX_PER_REPLICA_RETRY_COUNT, value: '1000000'}
            - {name: RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S, value: '30'}
          volumes:
          - name: models
            persistentVolumeClaim: {claimName: lapstrake-models}
          - name: shared-mem
            emptyDir: {medium: Memory}
          - name: hub-token
            secret:
              secretName: lapstrake
              optional: true
              items:
              - {key: hf_token, path: token}
    - groupName: machine-2
      labels: {lapstrake/machine: machine-2}
      replicas: 1
      minReplicas: 1
      maxReplicas: 1
      template:
        metadata:
          labels: {app.kubernetes.io/part-of: lapstrake}
        spec:
          readinessGates:
          - {conditionType: lapstrake/takes-traffic}
          tolerations:
          - {key: lapstrake/preemptible, operator: Exists}
          affinity:
            podAntiAffinity:
              preferredDuringSchedulingIgnoredDuringExecution:
              - weight: 100
                podAffinityTerm:
                  topologyKey: kubernetes.io/hostname
                  labelSelector:
                    matchLabels: {ray.io/node-type: worker}
                  matchLabelKeys: [ray.io/cluster]
          automountServiceAccountToken: false
          terminationGracePeriodSeconds: 45
          securityContext:
            runAsNonRoot: true
            runAsUser: 1000
            fsGroup: 1000
            fsGroupChangePolicy: OnRootMismatch
            seccompProfile: {type: RuntimeDefault}
          containers:
          - name: ray
            image: lapstrake:cpu
            securityContext:
              allowPrivilegeEscalation: false
              capabilities:
                drop: [ALL]
            volumeMounts:
            - {name: models, mountPath: /models}
            - {name: shared-mem, mountPath: /dev/shm}
            - {name: hub-token, mountPath: /etc/lapstrake/hub, readOnly: true}
            startupProbe:
              httpGet: {path: /api/healthz, port: 52365}
              periodSeconds: 5
              timeoutSeconds: 5
              failureThreshold: 120
            livenessProbe:
              httpGet: {path: /api/healthz, port: 52365}
              periodSeconds: 5
              timeoutSeconds: 5
              failureThreshold: 12
            readinessProbe:
              httpGet: {path: /api/healthz, port: 52365}
              periodSeconds: 5
              timeoutSeconds: 5
              failureThreshold: 3
            resources:
              limits: {memory: 5120Mi, cpu: '2'}
              requests: {cpu: '2'}
            env:
            - {name: HF_HOME, value: /models}
            - {name: HF_TOKEN_PATH, value: /etc/lapstrake/hub/token}
            - {name: NUMBA_CACHE_DIR, value: /models/kernels/numba}
            - {name: TRITON_CACHE_DIR, value: /models/kernels/triton}
            - {name: RAY_SERVE_MAX_PER_REPLICA_RETRY_COUNT, value: '1000000'}
            - {name: RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S, value: '30'}
          volumes:
          - name: models
            persistentVolumeClaim: {claimName: lapstrake-models}
          - name: shared-mem
            emptyDir: {medium: Memory}
          - name: hub-token
            secret:
              secretName: lapstrake
              optional: true
              items:
              - {key: hf_token, path: token}
    - groupName: machine-3
      labels: {lapstrake/machine: machine-3}
      replicas: 1
      minReplicas: 1
      maxReplicas: 1
      template:
        metadata:
          labels: {app.kubernetes.io/part-of: lapstrake}
        spec:
          readinessGates:
          - {conditionType: lapstrake/takes-traffic}
          tolerations:
          - {key: lapstrake/preemptible, operator: Exists}
          affinity:
            podAntiAffinity:
              preferredDuringSchedulingIgnoredDuringExecution:
              - weight: 100
                podAffinityTerm:
                  topologyKey: kubernetes.io/hostname
                  labelSelector:
                    matchLabels: {ray.io/node-type: worker}
                  matchLabelKeys: [ray.io/cluster]
          automountServiceAccountToken: false
          terminationGracePeriodSeconds: 45
          securityContext:
            runAsNonRoot: true
            runAsUser: 1000
            fsGroup: 1000
            fsGroupChangePolicy: OnRootMismatch
            seccompProfile: {type: RuntimeDefault}
          containers:
          - name: ray
            image: lapstrake:cpu
            securityContext:
              allowPrivilegeEscalation: false
              capabilities:
                drop: [ALL]
            volumeMounts:
            - {name: models, mountPath: /models}
            - {name: shared-mem, mountPath: /dev/shm}
            - {name: hub-token, mountPath: /etc/lapstrake/hub, readOnly: true}
            startupProbe:
              httpGet: {path: /api/healthz, port: 52365}
              periodSeconds: 5
              timeoutSeconds: 5
              failureThreshold: 120
            livenessProbe:
              httpGet: {path: /api/healthz, port: 52365}
              periodSeconds: 5
              timeoutSeconds: 5
              failureThreshold: 12
            readinessProbe:
              httpGet: {path: /api/healthz, port: 52365}
              periodSeconds: 5
              timeoutSeconds: 5
              failureThreshold: 3
            resources:
              limits: {memory: 5120Mi, cpu: '2'}
              requests: {cpu: '2'}
            env:
            - {name: HF_HOME, value: /models}
            - {name: HF_TOKEN_PATH, value: /etc/lapstrake/hub/token}
            - {name: NUMBA_CACHE_DIR, value: /models/kernels/numba}
            - {name: TRITON_CACHE_DIR, value: /models/kernels/triton}
            - {name: RAY_SERVE_MAX_PER_REPLICA_RETRY_COUNT, value: '1000000'}
            - {name: RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S, value: '30'}
          volumes:
          - name: models
            persistentVolumeClaim: {claimName: lapstrake-models}
          - name: shared-mem
            emptyDir: {medium: Memory}
          - name: hub-token
            secret:
              secretName: lapstrake
              optional: true
              items:
              - {key: hf_token, path: token}
    - groupName: machine-4
      labels: {lapstrake/machine: machine-4}
      replicas: 1
      minReplicas: 1
      maxReplicas: 1
      template:
        metadata:
          labels: {app.kubernetes.io/part-of: lapstrake}
        spec:
          readinessGates:
          - {conditionType: lapstrake/takes-traffic}
          tolerations:
          - {key: lapstrake/preemptible, operator: Exists}
          affinity:
            podAntiAffinity:
              preferredDuringSchedulingIgnoredDuringExecution:
              - weight: 100
                podAffinityTerm:
                  topologyKey: kubernetes.io/hostname
                  labelSelector:
                    matchLabels: {ray.io/node-type: worker}
                  matchLabelKeys: [ray.io/cluster]
          automountServiceAccountToken: false
          terminationGracePeriodSeconds: 45
          securityContext:
            runAsNonRoot: true
            runAsUser: 1000
            fsGroup: 1000
            fsGroupChangePolicy: OnRootMismatch
            seccompProfile: {type: RuntimeDefault}
          containers:
          - name: ray
            image: lapstrake:cpu
            securityContext:
              allowPrivilegeEscalation: false
              capabilities:
                drop: [ALL]
            volumeMounts:
            - {name: models, mountPath: /models}
            - {name: shared-mem, mountPath: /dev/shm}
            - {name: hub-token, mountPath: /etc/lapstrake/hub, readOnly: true}
            startupProbe:
              httpGet: {path: /api/healthz, port: 52365}
              periodSeconds: 5
              timeoutSeconds: 5
              failureThreshold: 120
            livenessProbe:
              httpGet: {path: /api/healthz, port: 52365}
              periodSeconds: 5
              timeoutSeconds: 5
              failureThreshold: 12
            readinessProbe:
              httpGet: {path: /api/healthz, port: 52365}
              periodSeconds: 5
              timeoutSeconds: 5
              failureThreshold: 3
            resources:
              limits: {memory: 5120Mi, cpu: '2'}
              requests: {cpu: '2'}
            env:
            - {name: HF_HOME, value: /models}
            - {name: HF_TOKEN_PATH, value: /etc/lapstrake/hub/token}
            - {name: NUMBA_CACHE_DIR, value: /models/kernels/numba}
            - {name: TRITON_CACHE_DIR, value: /models/kernels/triton}
            - {name: RAY_SERVE_MAX_PER_REPLICA_RETRY_COUNT, value: '1000000'}
            - {name: RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S, value: '30'}
          volumes:
          - name: models
            persistentVolumeClaim: {claimName: lapstrake-models}
          - name: shared-mem
            emptyDir: {medium: Memory}
          - name: hub-token
            secret:
              secretName: lapstrake
              optional: true
              items:
              - {key: hf_token, path: token}
