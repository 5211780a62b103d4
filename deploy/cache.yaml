# The weights, the cache's fits, vLLM's compiled graphs and the tables of `snug tune`. All pods share it.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: snug-cache
spec:
  accessModes: [ReadWriteMany]
  resources:
    requests: {storage: 1Ti}
