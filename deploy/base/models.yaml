# For all pods: the hub's cache, the compiled kernels and the weights archive.
# So a shard that replaces a preempted one downloads and compiles nothing.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: lapstrake-models
spec:
  accessModes: [ReadWriteMany]
  resources:
    requests:
      storage: 20Gi
