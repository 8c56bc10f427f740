# promtool test rules deploy/prometheus-rules.test.yaml
rule_files: [prometheus-rules.yaml]
evaluation_interval: 1m
tests:
  - name: Incidents recur from the fourth within an hour on
    interval: 1m
    input_series:
      - {series: 'stageward_incidents_total{kind="rank_died"}', values: 0x9 1x9 2x9 3x9 4x90}
    alert_rule_test:
      - {eval_time: 35m, alertname: StagewardIncidentsRecur}
      - eval_time: 45m
        alertname: StagewardIncidentsRecur
        exp_alerts:
          - exp_labels: {severity: warning, kind: rank_died}
            exp_annotations: {summary: More than three incidents of the kind rank_died within an hour.}
      - {eval_time: 120m, alertname: StagewardIncidentsRecur}

  - name: Three incidents stay three, though increase() extrapolates
    interval: 1m
    input_series:
      - {series: 'stageward_incidents_total{kind="deadlock"}', values: 0x70 3x70}
    alert_rule_test:
      - {eval_time: 90m30s, alertname: StagewardIncidentsRecur}

  - name: A failover is no alarm, and two standbys are
    interval: 1m
    input_series:
      - {series: 'stageward_leader{instance="a"}', values: 1x4 0x20}
      - {series: 'stageward_leader{instance="b"}', values: 0x4 1x4 0x20}
    alert_rule_test:
      - {eval_time: 8m, alertname: StagewardHasNoLeader}
      - eval_time: 12m
        alertname: StagewardHasNoLeader
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations: {summary: "No coordinator leads. Jobs train on, but a hang will not be recovered."}

  - name: The other rules fire after their time, and not before
    interval: 1m
    input_series:
      - {series: stageward_store_up, values: 1x4 0x20}
      - {series: 'stageward_alerts_firing{severity="critical"}', values: 0x4 1x20}
      - {series: 'stageward_jobs{state="recovering"}', values: 1x20}
      - {series: 'stageward_node_heartbeat_age_seconds{node="a"}', values: 0x3 60+60x20}
    promql_expr_test:
      - {expr: 'count(ALERTS{alertstate="firing", alertname!="StagewardHasNoLeader"})', eval_time: 4m}
      - expr: 'count(ALERTS{alertstate="firing", alertname!="StagewardHasNoLeader"})'
        eval_time: 7m
        exp_samples: [{value: 4}]
