# Alert rules for one Runrig cluster. docs/monitoring.md has the scrape configuration.
groups:
  - name: runrig
    rules:
      - alert: RunrigNoLeader
        expr: absent(runrig_leader == 1)
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: No master leads. Tasks run on, but nothing new starts.

      - alert: RunrigServerDown
        expr: up{job=~"runrig.*"} == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} does not answer Prometheus."

      - alert: RunrigAgentsLost
        expr: >-
          sum by (job, instance) (runrig_agents{state=~"disconnected|unreachable"})
          / sum by (job, instance) (runrig_agents) > 0.1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value | humanizePercentage }} of the agents are disconnected or unreachable."

      - alert: RunrigStoreFailing
        expr: increase(runrig_store_commit_failures_total[5m]) > 0
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} cannot write its store, and refuses changes. Its log has the cause."

      - alert: RunrigStoreSlow
        expr: histogram_quantile(0.99, rate(runrig_store_commit_seconds_bucket[5m])) > 0.5
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Writes to the store of {{ $labels.instance }} take {{ $value | humanizeDuration }}."

      - alert: RunrigEventLoopPaused
        expr: >-
          increase(runrig_event_loop_pause_seconds_count[5m])
          > ignoring (le) increase(runrig_event_loop_pause_seconds_bucket{le="2.5"}[5m])
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} has stood still for over 2.5 s."

      - alert: RunrigOffersHoarded
        expr: runrig_hoarding_frameworks > 0 and runrig_waiting_tasks > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Frameworks leave offers unanswered while work waits. The master's page names them.

      - alert: RunrigGuaranteeUnmet
        expr: >-
          count by (job, instance, role) (
            runrig_role_demand > 0 and runrig_role_consumed < 0.9 * runrig_role_guarantee
          ) and runrig_role_longest_wait_seconds > 900
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Role {{ $labels.role }} is below its guarantee, and its work has found no room for 20 minutes."

      - alert: RunrigPreemptionWastesWork
        expr: >-
          rate(runrig_preemption_lost_seconds_total{resource=~"cpus|gpus"}[1h]) / runrig_capacity > 0.1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "Preemption discards {{ $value | humanizePercentage }} of the cluster's {{ $labels.resource }}."

      - alert: RunrigIdleGpus
        expr: runrig_idle_gpus > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Tasks are leaving {{ $value }} GPUs unused; `runrig top --jobs` names them."

      - alert: RunrigTasksFailing
        expr: >-
          sum by (job, instance) (increase(runrig_tasks_ended_total{state=~"failed|error|lost"}[15m]))
          > 10 + 0.5 * sum by (job, instance) (increase(runrig_tasks_ended_total[15m]))
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: Most of the tasks that end are failing.
