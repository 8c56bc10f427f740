# An agent on every node with the label. Set the count of GPUs to what those nodes have.
apiVersion: apps/v1
kind: DaemonSet
metadata: {name: stageward-agent}
spec:
  updateStrategy: {type: OnDelete}  # Replacing an agent stops its jobs, so drain each node first.
  selector:
    matchLabels: {app: stageward-agent}
  template:
    metadata:
      labels: {app: stageward-agent}
    spec:
      nodeSelector: {stageward: agent}
      automountServiceAccountToken: false
      enableServiceLinks: false
      terminationGracePeriodSeconds: 600  # Its ranks save first.
      securityContext: {runAsNonRoot: true, runAsUser: 1000, fsGroup: 1000}
      tolerations:
        - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
      containers:
        - name: agent
          image: stageward
          args: [worker, --coordinator, "stageward:7411", --name, $(NODE), --address, $(POD_IP), --json]
          env:
            - name: NODE
              valueFrom: {fieldRef: {fieldPath: spec.nodeName}}
            - name: POD_IP
              valueFrom: {fieldRef: {fieldPath: status.podIP}}
            - name: STAGEWARD_TOKEN
              valueFrom: {secretKeyRef: {name: stageward, key: agent-token}}
          resources:
            limits: {nvidia.com/gpu: 8}
          volumeMounts:
            - {name: shm, mountPath: /dev/shm}
            - {name: shared, mountPath: /shared}
      volumes:
        - name: shm
          emptyDir: {medium: Memory, sizeLimit: 16Gi}
        - name: shared
          persistentVolumeClaim: {claimName: stageward-shared}
