# A leader and a standby. Only the leader is ready, so the Service sends everything to it.
apiVersion: apps/v1
kind: Deployment
metadata: {name: stageward-coordinator}
spec:
  replicas: 2
  strategy: {type: Recreate}  # A rolling update would wait for a standby to be ready. Jobs go on meanwhile.
  selector:
    matchLabels: {app: stageward-coordinator}
  template:
    metadata:
      labels: {app: stageward-coordinator}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext: {runAsNonRoot: true, runAsUser: 1000}
      affinity:
        podAntiAffinity:
          preferredDuringSchedulingIgnoredDuringExecution:
            - weight: 100
              podAffinityTerm:
                topologyKey: kubernetes.io/hostname
                labelSelector:
                  matchLabels: {app: stageward-coordinator}
      containers:
        - name: coordinator
          image: stageward
          args: [coordinator, --http, "0.0.0.0:7410", --grpc, "0.0.0.0:7411", --json]
          env:
            - name: STAGEWARD_TOKEN
              valueFrom: {secretKeyRef: {name: stageward, key: token}}
            - name: STAGEWARD_REDIS
              valueFrom: {secretKeyRef: {name: stageward, key: redis-url}}
          ports:
            - {name: http, containerPort: 7410}
            - {name: grpc, containerPort: 7411}
          livenessProbe: {httpGet: {path: /healthz, port: http}, initialDelaySeconds: 10, timeoutSeconds: 5}
          readinessProbe: {httpGet: {path: /readyz, port: http}, periodSeconds: 1, failureThreshold: 3}
          resources:
            requests: {cpu: "1", memory: 1Gi}
          volumeMounts:
            - {name: shared, mountPath: /shared, readOnly: true}
      volumes:
        - name: shared
          persistentVolumeClaim: {claimName: stageward-shared}
---
apiVersion: v1
kind: Service
metadata: {name: stageward}
spec:
  selector: {app: stageward-coordinator}
  ports:
    - {name: http, port: 7410, targetPort: http}
    - {name: grpc, port: 7411, targetPort: grpc}
