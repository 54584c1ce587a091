# Written by deploy/generate.py, as by this command, but with no `revision`:
#   lapstrake plan Qwen/Qwen3-235B-A22B-Instruct-2507-FP8 --device 4x79GiB@a --device 4x79GiB@b --survive 1
#     --cores 8 --gpu-memory-utilization 0.95 --max-model-len 32K --concurrency 64 --typical-length 4K
#     --max-num-seqs 256 --max-num-batched-tokens 4096 --kuberay --output FILE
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
        model: Qwen/Qwen3-235B-A22B-Instruct-2507-FP8
        max_model_len: 32768
        max_num_seqs: 256
        max_num_batched_tokens: 4096
        gpu_memory_utilization: 0.95
        router:
          label_selector:
            lapstrake/role: router
        weights_archive: /models/weights-archive
        shards:
        - name: a-gpu0
          layers: 0-22
          device: cuda
          num_gpus: 1
          label_selector:
            lapstrake/machine: a
        - name: b-gpu0
          layers: 0-22
          device: cuda
          num_gpus: 1
          label_selector:
            lapstrake/machine: b
        - name: a-gpu1
          layers: 23-46
          device: cuda
          num_gpus: 1
          label_selector:
            lapstrake/machine: a
        - name: b-gpu1
          layers: 23-46
          device: cuda
          num_gpus: 1
          label_selector:
            lapstrake/machine: b
        - name: a-gpu2
          layers: 47-70
          device: cuda
          num_gpus: 1
          label_selector:
            lapstrake/machine: a
        - name: b-gpu2
          layers: 47-70
          device: cuda
          num_gpus: 1
          label_selector:
            lapstrake/machine: b
        - name: a-gpu3
          layers: 71-93
          device: cuda
          num_gpus: 1
          label_selector:
            lapstrake/machine: a
        - name: b-gpu3
          layers: 71-93
          device: cuda
          num_gpus: 1
          label_selector:
            lapstrake/machine: b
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
            image: lapstrake:cuda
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
    - groupName: a
      labels: {lapstrake/machine: a}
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
          - {key: nvidia.com/gpu, operator: Exists}
          affinity:
            podAntiAffinity:
              requiredDuringSchedulingIgnoredDuringExecution:
              - topologyKey: kubernetes.io/hostname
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
            image: lapstrake:cuda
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
              limits: {memory: 65536Mi, cpu: '32', nvidia.com/gpu: '4'}
              requests: {cpu: '32'}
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
    - groupName: b
      labels: {lapstrake/machine: b}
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
          - {key: nvidia.com/gpu, operator: Exists}
          affinity:
            podAntiAffinity:
              requiredDuringSchedulingIgnoredDuringExecution:
              - topologyKey: kubernetes.io/hostname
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
            image: lapstrake:cuda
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
              limits: {memory: 65536Mi, cpu: '32', nvidia.com/gpu: '4'}
              requests: {cpu: '32'}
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
