# One server with snug. docs/deployment.md says what to change, and how to upgrade and roll back.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: snug
spec:
  replicas: 1
  strategy:
    # The old server answers until the new one is ready, which takes a second set of GPUs.
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
  progressDeadlineSeconds: 3600
  selector:
    matchLabels: {app: snug}
  template:
    metadata:
      labels: {app: snug}
      annotations: {prometheus.io/scrape: "true", prometheus.io/port: "8000"}
    spec:
      enableServiceLinks: false
      terminationGracePeriodSeconds: 330
      containers:
        - name: server
          image: vllm-snug:0.2.0
          command:
            - vllm
            - serve
            - $(MODEL)
            - --quantization=snug
            - --tensor-parallel-size=1
            - --host=$(POD_IP)
            - --port=8000
            - --shutdown-timeout=300
          env:
            - {name: MODEL, value: ibm-granite/granite-3.1-1b-a400m-instruct}
            - {name: POD_IP, valueFrom: {fieldRef: {fieldPath: status.podIP}}}
            - {name: HF_HOME, value: /cache/huggingface}
            - {name: VLLM_CACHE_ROOT, value: /cache/vllm}
          ports:
            - {name: http, containerPort: 8000}
          resources:
            limits: {nvidia.com/gpu: 1}
          startupProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 10
            failureThreshold: 360
          readinessProbe:
            httpGet: {path: /health, port: http}
            timeoutSeconds: 5
          livenessProbe:
            httpGet: {path: /health, port: http}
            timeoutSeconds: 10
            failureThreshold: 6
          volumeMounts:
            - {name: cache, mountPath: /cache}
            - {name: shared-memory, mountPath: /dev/shm}
      volumes:
        - name: cache
          persistentVolumeClaim: {claimName: snug-cache}
        - name: shared-memory
          emptyDir: {medium: Memory}
---
apiVersion: v1
kind: Service
metadata:
  name: snug
spec:
  selector: {app: snug}
  ports:
    - {name: http, port: 8000, targetPort: http}
