# Example Prometheus rules for a scrape job named "tidegate". See docs/operations/observability.md.
# Every gateway reports the whole installation, so each rule takes one value with max or min.
groups:
  - name: tidegate
    rules:
      - alert: TidegateGatewayDown
        expr: up{job="tidegate"} == 0
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.instance }} does not answer, or refuses the scrape's token."

      - alert: TidegateBrokerDown
        expr: min(tidegate_broker_up) == 0
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: The broker does not answer, so senders get 503.

      - alert: TidegateServiceMissing
        expr: max by (service) (tidegate_processes) == 0 and on () max(tidegate_broker_up) == 1
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: "No {{ $labels.service }} is running."

      - alert: TidegateStoreFilling
        expr: max by (store) (tidegate_store_used_ratio) > 0.8
        for: 5m
        labels: { severity: critical }
        annotations:
          summary: "The store for {{ $labels.store }} is {{ $value | humanizePercentage }} full."

      - alert: TidegateFlowStopped
        expr: max by (flow) (tidegate_flow_active) == 0 and max by (flow) (tidegate_backlog) > 0
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.flow }} is stopped while triggers wait. `tidegate doctor` says why."

      # Leave out flows that drain their webhook on a schedule: their triggers wait by design.
      - alert: TidegateTriggersWaitLong
        expr: max by (flow) (tidegate_oldest_waiting_seconds) > 900
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "A trigger of {{ $labels.flow }} has waited {{ $value | humanizeDuration }}."

      - alert: TidegateEventsNotRelayed
        expr: max by (flow) (tidegate_outbox_oldest_seconds) > 300
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: "What {{ $labels.flow }} emits does not reach its topics. `tidegate doctor` says why."

      - alert: TidegateKeysHeld
        expr: max by (flow) (tidegate_held_keys) > 0
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.flow }} has held keys. `tidegate held {{ $labels.flow }}` lists them."

      - alert: TidegateTriggersParked
        expr: max by (flow) (tidegate_parked) > 0
        for: 15m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.flow }} has parked triggers. Replay or discard them."

      # An empty name is an address that does not exist.
      - alert: TidegateSendersRefused
        expr: max by (kind, name, status) (rate(tidegate_refused_total{name!=""}[5m])) > 0
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.name }} keeps answering {{ $labels.status }}."

      - alert: TidegateSchedulesLate
        expr: >
          histogram_quantile(0.95,
            sum by (le) (rate(tidegate_schedule_lateness_seconds_bucket[10m]))) > 5
        for: 15m
        labels: { severity: warning }
        annotations:
          summary: "Schedules fire {{ $value | humanizeDuration }} late."

      - alert: TidegateProjectionBehind
        expr: tidegate_projection_lag_events > 10000
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "Status on {{ $labels.instance }} is {{ $value }} events behind the log."

      - alert: TidegatePoliciesNotApplied
        expr: time() - max by (policy) (tidegate_policy_pass_timestamp_seconds) > 3600
        labels: { severity: warning }
        annotations:
          summary: "The queue service has not applied {{ $labels.policy }} for an hour."
