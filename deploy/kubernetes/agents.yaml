# An agent on every node with the label. Set the resources to what those nodes have.
# Give their kubelets 'singleProcessOOMKill: true' (Kubernetes 1.32 or later). Otherwise a rank that runs out of memory
# takes the agent and all other ranks of its container with it, and the job has to recover from a lost node.
# It asks for RDMA. docs/cluster.md says what that takes of the nodes, and what to remove if they have none.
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
          args: [worker, --coordinator, "stageward-0:7411,stageward-1:7411", --name, $(NODE), --address, $(POD_IP), --json]
          env:
            - name: NODE
              valueFrom: {fieldRef: {fieldPath: spec.nodeName}}
            - name: POD_IP
              valueFrom: {fieldRef: {fieldPath: status.podIP}}
            - name: STAGEWARD_TOKEN
              valueFrom: {secretKeyRef: {name: stageward, key: agent-token}}
            - {name: NCCL_NET, value: IB}  # If NCCL finds no RDMA device, it fails instead of quietly using TCP.
          securityContext:
            # RDMA locks memory. Only root gets the use of this, so also lift the container runtime's memlock limit.
            capabilities: {add: [IPC_LOCK]}
          resources:
            requests: {cpu: "64", memory: 512Gi}  # The memory holds the ranks' snapshots too.
            limits:
              nvidia.com/gpu: 8
              rdma/rdma_shared_device_a: 1  # The name is the one that your RDMA device plugin gives.
          volumeMounts:
            - {name: shm, mountPath: /dev/shm}
            - {name: shared, mountPath: /shared}
      volumes:
        - name: shm
          emptyDir: {medium: Memory, sizeLimit: 16Gi}
        - name: shared
          persistentVolumeClaim: {claimName: stageward-shared}
