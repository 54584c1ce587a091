# The hub's cache, for all pods: a shard that replaces a preempted one downloads nothing.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: lapstrake-models
spec:
  accessModes: [ReadWriteMany]
  resources:
    requests:
      storage: 20Gi
