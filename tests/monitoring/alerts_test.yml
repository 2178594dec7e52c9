rule_files: [../../deploy/monitoring/alerts.yml]
tests:
  - name: healthy
    interval: 1m
    input_series:
      - {series: 'up{job="runrig-master"}', values: 1x60}
      - {series: runrig_leader, values: 1x60}
      - {series: 'runrig_agents{state="active"}', values: 99x60}
      - {series: 'runrig_agents{state="unreachable"}', values: 1x60}
      - {series: runrig_store_commit_failures_total, values: 0x60}
      - {series: 'runrig_store_commit_seconds_bucket{le="0.1"}', values: 0+9x60}
      - {series: 'runrig_store_commit_seconds_bucket{le="+Inf"}', values: 0+9x60}
      - {series: runrig_event_loop_pause_seconds_count, values: 0+600x60}
      - {series: 'runrig_event_loop_pause_seconds_bucket{le="2.5"}', values: 0+600x60}
      - {series: runrig_hoarding_frameworks, values: 0x60}
      - {series: runrig_waiting_tasks, values: 5x60}
      - {series: 'runrig_role_demand{role="a", resource="cpus"}', values: 5x60}
      - {series: 'runrig_role_consumed{role="a", resource="cpus"}', values: 10x60}
      - {series: 'runrig_role_guarantee{role="a", resource="cpus"}', values: 10x60}
      - {series: 'runrig_role_longest_wait_seconds{role="a"}', values: 0+60x60}
      - {series: 'runrig_capacity{resource="cpus"}', values: 100x60}
      - {series: 'runrig_preemption_lost_seconds_total{resource="cpus"}', values: 0+60x60}
      - {series: 'runrig_tasks_ended_total{state="finished"}', values: 0+100x60}
      - {series: 'runrig_tasks_ended_total{state="failed"}', values: 0+5x60}
    promql_expr_test:
      - {expr: ALERTS, eval_time: 1h, exp_samples: []}

  - name: every fault
    interval: 1m
    input_series:
      - {series: 'up{job="runrig-master"}', values: 0x60}
      - {series: runrig_leader, values: 0x60}
      - {series: 'runrig_agents{state="active"}', values: 80x60}
      - {series: 'runrig_agents{state="unreachable"}', values: 20x60}
      - {series: runrig_store_commit_failures_total, values: 0+1x60}
      - {series: 'runrig_store_commit_seconds_bucket{le="1.0"}', values: 0x60}
      - {series: 'runrig_store_commit_seconds_bucket{le="+Inf"}', values: 0+9x60}
      - {series: runrig_event_loop_pause_seconds_count, values: 0+600x60}
      - {series: 'runrig_event_loop_pause_seconds_bucket{le="2.5"}', values: 0+599x60}
      - {series: runrig_hoarding_frameworks, values: 1x60}
      - {series: runrig_idle_gpus, values: 2x60}
      - {series: runrig_waiting_tasks, values: 5x60}
      - {series: 'runrig_role_demand{role="a", resource="cpus"}', values: 5x60}
      - {series: 'runrig_role_consumed{role="a", resource="cpus"}', values: 2x60}
      - {series: 'runrig_role_guarantee{role="a", resource="cpus"}', values: 10x60}
      - {series: 'runrig_role_longest_wait_seconds{role="a"}', values: 0+60x60}
      - {series: 'runrig_capacity{resource="cpus"}', values: 100x60}
      - {series: 'runrig_preemption_lost_seconds_total{resource="cpus"}', values: 0+1800x60}
      - {series: 'runrig_tasks_ended_total{state="finished"}', values: 0+5x60}
      - {series: 'runrig_tasks_ended_total{state="failed"}', values: 0+100x60}
    promql_expr_test:
      - expr: count(ALERTS{alertstate="firing"})
        eval_time: 1h
        exp_samples: [{labels: "{}", value: 11}]
