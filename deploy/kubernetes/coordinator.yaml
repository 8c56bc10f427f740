# A leader and a standby. Both count as ready, so that a rollout ends. Agents list both, and the proxy finds the leader.
apiVersion: apps/v1
kind: StatefulSet
metadata: {name: stageward-coordinator}
spec:
  replicas: 2
  serviceName: stageward-coordinator
  podManagementPolicy: Parallel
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
          # Set --public-url to where people reach the proxy.
          args: [coordinator, --http, "0.0.0.0:7410", --grpc, "0.0.0.0:7411", --public-url, "http://stageward:7410", --json]
          env:
            - name: STAGEWARD_TOKEN
              valueFrom: {secretKeyRef: {name: stageward, key: token}}
            - name: STAGEWARD_REDIS
              valueFrom: {secretKeyRef: {name: stageward, key: redis-url}}
          ports:
            - {name: http, containerPort: 7410}
            - {name: grpc, containerPort: 7411}
          livenessProbe: {httpGet: {path: /healthz, port: http}, initialDelaySeconds: 10, timeoutSeconds: 5}
          readinessProbe: {httpGet: {path: /healthz, port: http}, periodSeconds: 2}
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
metadata: {name: stageward-coordinator}
spec:
  clusterIP: None
  selector: {app: stageward-coordinator}
---
# Each pod has a Service too, whose address outlasts it.
apiVersion: v1
kind: Service
metadata: {name: stageward-0}
spec:
  selector: {statefulset.kubernetes.io/pod-name: stageward-coordinator-0}
  ports:
    - {name: http, port: 7410, targetPort: http}
    - {name: grpc, port: 7411, targetPort: grpc}
---
apiVersion: v1
kind: Service
metadata: {name: stageward-1}
spec:
  selector: {statefulset.kubernetes.io/pod-name: stageward-coordinator-1}
  ports:
    - {name: http, port: 7410, targetPort: http}
    - {name: grpc, port: 7411, targetPort: grpc}
