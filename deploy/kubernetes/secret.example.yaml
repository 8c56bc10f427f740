# Fill in and apply. docs/cluster.md says how the agents' token follows from the operator's.
apiVersion: v1
kind: Secret
metadata: {name: stageward}
stringData:
  token: CHANGE-ME
  agent-token: CHANGE-ME
  redis-url: redis://:CHANGE-ME@redis:6379/0
