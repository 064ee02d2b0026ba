# A StatefulSet gives each replica a volume of its own, and needs no spare GPU for an update.
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: completiond
spec:
  replicas: 1
  serviceName: completiond
  podManagementPolicy: Parallel
  selector:
    matchLabels:
      app.kubernetes.io/name: completiond
  template:
    metadata:
      labels:
        app.kubernetes.io/name: completiond
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "8000"
        prometheus.io/path: /metrics
    spec:
      # This covers the preStop sleep, --shutdown-grace and the engine's exit.
      terminationGracePeriodSeconds: 150
      # A service named vllm would set VLLM_PORT, which vLLM reads as its own.
      enableServiceLinks: false
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        fsGroup: 10001
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: { type: RuntimeDefault }
      tolerations:
        - { key: nvidia.com/gpu, operator: Exists, effect: NoSchedule }
      containers:
        - name: completiond
          image: completiond
          args:
            - HuggingFaceTB/SmolLM2-135M
            - --shutdown-grace=120
            - --public-metrics
          env:
            - name: COMPLETIOND_API_KEY
              valueFrom:
                secretKeyRef: { name: completiond, key: api-key }
            - name: HF_TOKEN
              valueFrom:
                secretKeyRef: { name: completiond, key: hf-token, optional: true }
          ports:
            - { name: http, containerPort: 8000 }
          resources:
            requests: { cpu: "4", memory: 16Gi }
            limits: { nvidia.com/gpu: 1 }
          # The download, the load and compiling may take an hour. The other probes wait for this.
          startupProbe:
            httpGet: { path: /health, port: http }
            periodSeconds: 5
            timeoutSeconds: 5
            failureThreshold: 720
          readinessProbe:
            httpGet: { path: /health, port: http }
            periodSeconds: 5
            timeoutSeconds: 5
          livenessProbe:
            httpGet: { path: /health, port: http }
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 6
          lifecycle:
            # After SIGTERM new requests get a 503, so first let the service stop sending them.
            preStop:
              sleep: { seconds: 10 }
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: { drop: [ALL] }
          volumeMounts:
            - { name: cache, mountPath: /cache }
            - { name: shared-memory, mountPath: /dev/shm }
      volumes:
        # vLLM's processes exchange tensors here, and the default is 64 MB.
        - name: shared-memory
          emptyDir: { medium: Memory, sizeLimit: 8Gi }
  volumeClaimTemplates:
    - metadata:
        name: cache
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: { storage: 100Gi }
