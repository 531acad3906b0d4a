# Alert rules for Prometheus. docs/runbook.md says what to do about each finding.
groups:
  - name: allocguard
    rules:
      - alert: AllocguardCriticalFinding
        expr: allocguard_findings_open{severity="critical"} > 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.rule }} on {{ $labels.instance }}: a workload lacks what it was promised."
          description: "Run `allocguard status` on the node."
      - alert: AllocguardWarningFinding
        expr: allocguard_findings_open{severity="warning"} > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.rule }} has lasted on {{ $labels.instance }}."
          description: "Run `allocguard status` on the node."
      - alert: AllocguardPassingFault
        expr: increase(allocguard_findings_unsilenced_total{severity!="info"}[10m]) > 0 unless on (job, instance, severity) allocguard_findings_open > 0
        labels: {severity: warning}
        annotations:
          summary: "A fault on {{ $labels.instance }} has come and gone in the last ten minutes."
          description: "`kubectl allocguard events --type finding` or `allocguard events --since 1h` says what it was."
      - alert: AllocguardDisarmed
        expr: allocguard_disarmed == 1 and on (job, instance) allocguard_maintenance == 0
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} has been disarmed for half an hour."
          description: "Nothing is refused or repaired there. `allocguard status` says what has disarmed it."
      - alert: AllocguardBraked
        expr: allocguard_braked == 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "The brake on {{ $labels.instance }} holds refusals and repairs."
          description: "The ledger disagrees with many workloads. See `allocguard explain rule action-limit-reached`."
      # This needs kube-state-metrics.
      - alert: AllocguardNoAgent
        expr: max by (node) (kube_node_info{os_image!~"Windows.*"}) unless on (node) allocguard_info
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "No agent is scraped on {{ $labels.node }}."
          description: "`kubectl allocguard status` says why. Look at the DaemonSet's tolerations and nodeSelector."
      - alert: AllocguardActing
        expr: increase(allocguard_actions_total{action=~"refused|repaired|held"}[15m]) > 0
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "Something on {{ $labels.instance }} keeps being {{ $labels.action }}."
          description: "`allocguard events --type finding --since 1h` names the writer."
      - alert: AllocguardDown
        expr: up == 0 and on (job, instance) last_over_time(allocguard_workloads[1d])
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The agent on {{ $labels.instance }} does not answer."
          description: "Nothing new is found or repaired there."
      - alert: AllocguardLedgerStale
        expr: allocguard_ledger_age_seconds > 600 and on (job, instance) allocguard_maintenance == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The orchestrator on {{ $labels.instance }} has not confirmed its allocations for ten minutes."
          description: "Nothing is refused meanwhile. Check the kubelet or Nomad."
      - alert: AllocguardLedgerUntrusted
        expr: allocguard_ledger_trusted == 0 and on (job, instance) allocguard_maintenance == 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "The ledger of {{ $labels.part }} on {{ $labels.instance }} cannot be believed."
          description: "Nothing is refused or repaired by it. Run `allocguard status` on the node."
      - alert: AllocguardHookMissing
        expr: allocguard_capability == 0
        for: 15m
        labels: {severity: info}
        annotations:
          summary: "{{ $labels.instance }} lacks {{ $labels.capability }}."
          description: "`allocguard doctor` says what that costs, and how to get it."
      - alert: AllocguardLosingRecords
        expr: increase(allocguard_events_lost_total[1h]) > 0
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} has lost records at the stage {{ $labels.stage }}."
          description: "`allocguard events --type gap` says how many."
      - alert: AllocguardJournalFailing
        expr: allocguard_journal_writable == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The journal on {{ $labels.instance }} cannot be written."
          description: "Guarding goes on. Look for a full or read-only disk."
      - alert: AllocguardSinkBehind
        expr: allocguard_sink_lag_records > 0 and resets(allocguard_sink_lag_records[15m]) == 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "The sink {{ $labels.sink }} on {{ $labels.instance }} takes no records."
          description: "They wait in the journal. `allocguard status` says why."
