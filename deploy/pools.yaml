# A prefill pool, a decode pool and their router. docs/deployment.md says what to change. First make the secret:
#
#   kubectl create secret generic snug-pools --from-literal=secret=$(openssl rand -hex 32)
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: snug-prefill
spec:
  serviceName: snug-pools
  replicas: 1  # The router's command names each replica.
  podManagementPolicy: Parallel
  selector:
    matchLabels: {app: snug-pools, role: prefill}
  template:
    metadata:
      labels: {app: snug-pools, role: prefill}
      annotations: {prometheus.io/scrape: "true", prometheus.io/port: "8000"}
    spec:
      enableServiceLinks: false
      terminationGracePeriodSeconds: 330
      containers:
        - name: prefill
          image: vllm-snug:0.2.0
          command:
            - vllm
            - serve
            - $(MODEL)
            - --quantization=snug
            - '--additional-config={"snug": {"role": "prefill"}}'
            - --tensor-parallel-size=1
            - --host=$(POD_IP)
            - --port=8000
            - --shutdown-timeout=300
          env:
            - {name: MODEL, value: ibm-granite/granite-3.1-1b-a400m-instruct}
            - {name: POD_IP, valueFrom: {fieldRef: {fieldPath: status.podIP}}}
            - {name: SNUG_POOL_SECRET, valueFrom: {secretKeyRef: {name: snug-pools, key: secret}}}
            - {name: VLLM_NIXL_SIDE_CHANNEL_HOST, value: $(POD_IP)}
            - {name: VLLM_NIXL_SIDE_CHANNEL_PORT, value: "5600"}
            - {name: UCX_NET_DEVICES, value: eth0}  # Add the RDMA devices, or the blocks go over TCP.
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
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: snug-decode
spec:
  serviceName: snug-pools
  replicas: 1  # The router's command names each replica.
  podManagementPolicy: Parallel
  selector:
    matchLabels: {app: snug-pools, role: decode}
  template:
    metadata:
      labels: {app: snug-pools, role: decode}
      annotations: {prometheus.io/scrape: "true", prometheus.io/port: "8000"}
    spec:
      enableServiceLinks: false
      terminationGracePeriodSeconds: 330
      containers:
        - name: decode
          image: vllm-snug:0.2.0
          command:
            - vllm
            - serve
            - $(MODEL)
            - --quantization=snug
            - '--additional-config={"snug": {"role": "decode"}}'
            - --tensor-parallel-size=1
            - --host=$(POD_IP)
            - --port=8000
            - --shutdown-timeout=300
          env:
            - {name: MODEL, value: ibm-granite/granite-3.1-1b-a400m-instruct}
            - {name: POD_IP, valueFrom: {fieldRef: {fieldPath: status.podIP}}}
            - {name: SNUG_POOL_SECRET, valueFrom: {secretKeyRef: {name: snug-pools, key: secret}}}
            - {name: UCX_NET_DEVICES, value: eth0}  # Add the RDMA devices, or the blocks go over TCP.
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
apiVersion: apps/v1
kind: Deployment
metadata:
  name: snug-router
spec:
  replicas: 1
  progressDeadlineSeconds: 3600
  selector:
    matchLabels: {app: snug-router}
  template:
    metadata:
      labels: {app: snug-router}
      annotations: {prometheus.io/scrape: "true", prometheus.io/port: "29000"}
    spec:
      enableServiceLinks: false
      containers:
        - name: router
          image: vllm-snug:0.2.0
          command:
            - vllm-router
            - --vllm-pd-disaggregation
            - --prefill=http://snug-prefill-0.snug-pools:8000
            - --decode=http://snug-decode-0.snug-pools:8000
            - --host=$(POD_IP)
            - --port=8000
            - --prometheus-host=$(POD_IP)
            - --prometheus-port=29000
            - --worker-startup-timeout-secs=3600
            - --worker-startup-check-interval=2
            - --health-check-interval-secs=1
          env:
            - {name: POD_IP, valueFrom: {fieldRef: {fieldPath: status.podIP}}}
            - {name: NVIDIA_VISIBLE_DEVICES, value: void}  # The image would otherwise get its node's GPUs.
          ports:
            - {name: http, containerPort: 8000}
          readinessProbe:
            httpGet: {path: /health, port: http}
            timeoutSeconds: 5
---
# It gives each pool's pod a name.
apiVersion: v1
kind: Service
metadata:
  name: snug-pools
spec:
  clusterIP: None
  selector: {app: snug-pools}
  ports:
    - {name: http, port: 8000, targetPort: http}
---
apiVersion: v1
kind: Service
metadata:
  name: snug-router
spec:
  selector: {app: snug-router}
  ports:
    - {name: http, port: 8000, targetPort: http}
---
# Whoever reaches a prefill pool's NIXL ports can read its staged blocks. So only the pools may reach those.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: snug-pools
spec:
  podSelector:
    matchLabels: {app: snug-pools}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels: {app: snug-pools}
    - from:
        - podSelector:
            matchLabels: {app: snug-router}
        - namespaceSelector:  # Prometheus' own.
            matchLabels: {kubernetes.io/metadata.name: monitoring}
      ports:
        - port: http
