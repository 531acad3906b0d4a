# For promtool. Each alert has a node on which it fires, and one beside it on which it stays silent.
rule_files: [../../../deploy/helm/allocguard/files/prometheus-alerts.yaml]
tests:
  - interval: 1m
    input_series:
      - {series: 'allocguard_findings_open{severity="critical",rule="cpu-double-pin",job="a",instance="bad"}', values: 1+0x60}
      - {series: 'allocguard_findings_open{severity="critical",rule="cpu-double-pin",job="a",instance="good"}', values: 1 stale}
    promql_expr_test:
      - expr: count by (instance) (ALERTS{alertname="AllocguardCriticalFinding", alertstate="firing"})
        eval_time: 33m
        exp_samples: [{labels: '{instance="bad"}', value: 1}]
  - interval: 1m
    input_series:
      - {series: 'allocguard_findings_open{severity="warning",rule="cpu-drift",job="a",instance="bad"}', values: 1+0x60}
      - {series: 'allocguard_findings_open{severity="warning",rule="cpu-drift",job="a",instance="good"}', values: _x20 1+0x40}
    promql_expr_test:
      - expr: count by (instance) (ALERTS{alertname="AllocguardWarningFinding", alertstate="firing"})
        eval_time: 33m
        exp_samples: [{labels: '{instance="bad"}', value: 1}]
  - interval: 1m
    input_series:
      - {series: 'allocguard_actions_total{action="refused",job="a",instance="bad"}', values: 0+1x60}
      - {series: 'allocguard_actions_total{action="refused",job="a",instance="good"}', values: 0 1+0x60}
    promql_expr_test:
      - expr: count by (instance) (ALERTS{alertname="AllocguardActing", alertstate="firing"})
        eval_time: 33m
        exp_samples: [{labels: '{instance="bad"}', value: 1}]
  - interval: 1m
    input_series:
      - {series: 'up{job="a",instance="bad"}', values: 1 0+0x60}
      - {series: 'allocguard_workloads{job="a",instance="bad"}', values: 3 stale}
      - {series: 'up{job="a",instance="good"}', values: 1+0x60}
      - {series: 'allocguard_workloads{job="a",instance="good"}', values: 3+0x60}
      - {series: 'up{job="other",instance="good"}', values: 0+0x60}
    promql_expr_test:
      - expr: count by (instance) (ALERTS{alertname="AllocguardDown", alertstate="firing"})
        eval_time: 33m
        exp_samples: [{labels: '{instance="bad"}', value: 1}]
  - interval: 1m
    input_series:
      - {series: 'allocguard_ledger_age_seconds{job="a",instance="bad"}', values: 0+60x60}
      - {series: 'allocguard_ledger_age_seconds{job="a",instance="good"}', values: 3+0x60}
      - {series: 'allocguard_ledger_age_seconds{job="a",instance="serviced"}', values: 0+60x60}
      - {series: 'allocguard_maintenance{job="a",instance="bad"}', values: 0+0x60}
      - {series: 'allocguard_maintenance{job="a",instance="good"}', values: 0+0x60}
      - {series: 'allocguard_maintenance{job="a",instance="serviced"}', values: 1+0x60}
    promql_expr_test:
      - expr: count by (instance) (ALERTS{alertname="AllocguardLedgerStale", alertstate="firing"})
        eval_time: 33m
        exp_samples: [{labels: '{instance="bad"}', value: 1}]
  - interval: 1m
    input_series:
      - {series: 'allocguard_ledger_trusted{part="cpus",job="a",instance="bad"}', values: 0+0x60}
      - {series: 'allocguard_ledger_trusted{part="cpus",job="a",instance="good"}', values: 1 0 1+0x60}
      - {series: 'allocguard_ledger_trusted{part="cpus",job="a",instance="serviced"}', values: 0+0x60}
      - {series: 'allocguard_maintenance{job="a",instance="bad"}', values: 0+0x60}
      - {series: 'allocguard_maintenance{job="a",instance="good"}', values: 0+0x60}
      - {series: 'allocguard_maintenance{job="a",instance="serviced"}', values: 1+0x60}
    promql_expr_test:
      - expr: count by (instance) (ALERTS{alertname="AllocguardLedgerUntrusted", alertstate="firing"})
        eval_time: 33m
        exp_samples: [{labels: '{instance="bad"}', value: 1}]
  - interval: 1m
    input_series:
      - {series: 'allocguard_capability{capability="ebpf",job="a",instance="bad"}', values: 0+0x60}
      - {series: 'allocguard_capability{capability="ebpf",job="a",instance="good"}', values: 1+0x60}
    promql_expr_test:
      - expr: count by (instance) (ALERTS{alertname="AllocguardHookMissing", alertstate="firing"})
        eval_time: 33m
        exp_samples: [{labels: '{instance="bad"}', value: 1}]
  - interval: 1m
    input_series:
      - {series: 'allocguard_events_lost_total{stage="kernel",job="a",instance="bad"}', values: 0 0 9+0x60}
      - {series: 'allocguard_events_lost_total{stage="kernel",job="a",instance="good"}', values: 9+0x60}
    promql_expr_test:
      - expr: count by (instance) (ALERTS{alertname="AllocguardLosingRecords", alertstate="firing"})
        eval_time: 33m
        exp_samples: [{labels: '{instance="bad"}', value: 1}]
  - interval: 1m
    input_series:
      - {series: 'allocguard_journal_writable{job="a",instance="bad"}', values: 0+0x60}
      - {series: 'allocguard_journal_writable{job="a",instance="good"}', values: 1+0x60}
    promql_expr_test:
      - expr: count by (instance) (ALERTS{alertname="AllocguardJournalFailing", alertstate="firing"})
        eval_time: 33m
        exp_samples: [{labels: '{instance="bad"}', value: 1}]
  - interval: 1m
    input_series:
      - {series: 'allocguard_sink_lag_records{sink="otlp",job="a",instance="bad"}', values: 5+1x60}
      - {series: 'allocguard_sink_lag_records{sink="otlp",job="a",instance="good"}', values: 3 9 4 3 9 4 3 9 4 3 9 4 3 9 4 3 9 4 3 9 4 3 9 4 3 9 4 3 9 4 3 9 4 3 9 4 3 9 4 3 9 4 3 9 4}
    promql_expr_test:
      - expr: count by (instance) (ALERTS{alertname="AllocguardSinkBehind", alertstate="firing"})
        eval_time: 33m
        exp_samples: [{labels: '{instance="bad"}', value: 1}]
  - interval: 1m
    input_series:
      - {series: 'allocguard_findings_unsilenced_total{severity="critical",job="a",instance="bad"}', values: 0+0x30 1+0x30}
      - {series: 'allocguard_findings_unsilenced_total{severity="critical",job="a",instance="good"}', values: 0 1+0x60}
      - {series: 'allocguard_findings_unsilenced_total{severity="info",job="a",instance="good"}', values: 0+1x60}
      - {series: 'allocguard_findings_unsilenced_total{severity="critical",job="a",instance="lasting"}', values: 0+0x30 1+0x30}
      - {series: 'allocguard_findings_open{severity="critical",rule="cpu-double-pin",job="a",instance="lasting"}', values: _x31 1+0x30}
    promql_expr_test:
      - expr: count by (instance) (ALERTS{alertname="AllocguardPassingFault", alertstate="firing"})
        eval_time: 33m
        exp_samples: [{labels: '{instance="bad"}', value: 1}]
  - interval: 1m
    input_series:
      - {series: 'allocguard_disarmed{job="a",instance="bad"}', values: 1+0x60}
      - {series: 'allocguard_disarmed{job="a",instance="good"}', values: 1+0x20 0+0x40}
      - {series: 'allocguard_disarmed{job="a",instance="serviced"}', values: 1+0x60}
      - {series: 'allocguard_maintenance{job="a",instance="bad"}', values: 0+0x60}
      - {series: 'allocguard_maintenance{job="a",instance="good"}', values: 0+0x60}
      - {series: 'allocguard_maintenance{job="a",instance="serviced"}', values: 1+0x60}
    promql_expr_test:
      - expr: count by (instance) (ALERTS{alertname="AllocguardDisarmed", alertstate="firing"})
        eval_time: 33m
        exp_samples: [{labels: '{instance="bad"}', value: 1}]
  - interval: 1m
    input_series:
      - {series: 'allocguard_braked{job="a",instance="bad"}', values: 1+0x60}
      - {series: 'allocguard_braked{job="a",instance="good"}', values: 0+0x28 1+0x30}
    promql_expr_test:
      - expr: count by (instance) (ALERTS{alertname="AllocguardBraked", alertstate="firing"})
        eval_time: 33m
        exp_samples: [{labels: '{instance="bad"}', value: 1}]
  - interval: 1m
    input_series:
      - {series: 'kube_node_info{node="bad",os_image="Debian"}', values: 1+0x60}
      - {series: 'kube_node_info{node="good",os_image="Debian"}', values: 1+0x60}
      - {series: 'kube_node_info{node="other",os_image="Windows Server"}', values: 1+0x60}
      - {series: 'allocguard_info{node="good",job="a",instance="10.0.0.1:9478"}', values: 1+0x60}
    promql_expr_test:
      - expr: count by (node) (ALERTS{alertname="AllocguardNoAgent", alertstate="firing"})
        eval_time: 33m
        exp_samples: [{labels: '{node="bad"}', value: 1}]
