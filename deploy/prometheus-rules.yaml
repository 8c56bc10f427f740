groups:
  - name: stageward
    rules:
      - alert: StagewardHasNoLeader
        expr: max(stageward_leader) == 0 or absent(stageward_leader)
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: No coordinator leads. Jobs train on, but a hang will not be recovered.
      - alert: StagewardStoreIsAway
        expr: stageward_store_up == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: The coordinator cannot write to its store, and refuses new jobs.
      - alert: StagewardJobFailed
        expr: stageward_alerts_firing{severity="critical"} > 0
        labels: {severity: critical}
        annotations:
          summary: A job has failed, and nobody has acknowledged it.
      - alert: StagewardRecoveryTakesLong
        expr: stageward_jobs{state="recovering"} > 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: A job has been recovering for five minutes. It may be waiting for a spare node.
      - alert: StagewardNodeIsSilent
        expr: stageward_node_heartbeat_age_seconds > 60
        labels: {severity: warning}
        annotations:
          summary: Node {{ $labels.node }} has been silent for over a minute.
      - alert: StagewardIncidentsRecur
        # increase() extrapolates, so that three incidents come out as a little more.
        expr: round(sum by (kind) (increase(stageward_incidents_total[1h]))) > 3
        labels: {severity: warning}
        annotations:
          summary: More than three incidents of the kind {{ $labels.kind }} within an hour.
