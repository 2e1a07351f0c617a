# promtool test rules config/alerts.test.yml
rule_files: [alerts.yml]
tests:
  - name: the brake raises an alert
    interval: 1m
    input_series:
      - { series: 'consul_shim_reap_brake{instance="a"}', values: 0 1 1 1 0 }
    alert_rule_test:
      - { alertname: ConsulShimBrakeHolds, eval_time: 0m }
      - alertname: ConsulShimBrakeHolds
        eval_time: 2m
        exp_alerts:
          - exp_labels: { instance: a, severity: critical }
            exp_annotations:
              summary: Too much looks dead at once from a, so nothing is reaped. Run consul-shim status.
      - { alertname: ConsulShimBrakeHolds, eval_time: 4m }

  - name: a long ejection raises an alert, and a restart does not
    interval: 1m
    input_series:
      - { series: 'consul_shim_oldest_ejection_age_seconds{instance="a"}', values: 0 30 0 0+60x70 }
    alert_rule_test:
      - { alertname: ConsulShimLongEjection, eval_time: 60m }
      - alertname: ConsulShimLongEjection
        eval_time: 65m
        exp_alerts:
          - exp_labels: { instance: a, severity: warning }
            exp_annotations:
              summary: An instance on a has been out of traffic for an hour. Start its app or deregister it; consul-shim status names it.

  - name: a shim that cannot look raises an alert, and its agent's restart does not
    interval: 1m
    input_series:
      - { series: 'consul_shim_can_eject{instance="a"}', values: 1 0 0 1 0+0x15 }
    alert_rule_test:
      - { alertname: ConsulShimCannotEject, eval_time: 12m }
      - alertname: ConsulShimCannotEject
        eval_time: 15m
        exp_alerts:
          - exp_labels: { instance: a, severity: warning }
            exp_annotations:
              summary: The shim on a cannot keep dead instances out of traffic. Run consul-shim status.

  - name: a shim that would not obey a pause raises an alert
    interval: 1m
    input_series:
      - { series: 'consul_shim_can_read_pause{instance="a"}', values: 1 0x70 }
    alert_rule_test:
      - { alertname: ConsulShimCannotReadPause, eval_time: 55m }
      - alertname: ConsulShimCannotReadPause
        eval_time: 65m
        exp_alerts:
          - exp_labels: { instance: a, severity: warning }
            exp_annotations:
              summary: The shim on a would not obey a pause. Run consul-shim doctor.

  - name: the fleet's zombies are counted once each
    interval: 1m
    input_series:
      - { series: 'consul_shim_suspect_instances{instance="a", reason="replaced"}', values: 2 }
      - { series: 'consul_shim_suspect_instances{instance="b", reason="replaced"}', values: 3 }
      - { series: 'consul_shim_suspect_instances{instance="a", reason="dead-node"}', values: 7 }
      - { series: 'consul_shim_suspect_instances{instance="b", reason="dead-node"}', values: 7 }
    promql_expr_test:
      - expr: sum(consul_shim_suspect_instances{reason!="dead-node"} or max(consul_shim_suspect_instances{reason="dead-node"}))
        eval_time: 0m
        exp_samples: [{ value: 12 }]
      - expr: consul_shim:zombies
        eval_time: 0m
        exp_samples:
          - { labels: 'consul_shim:zombies{reason="replaced"}', value: 5 }
          - { labels: 'consul_shim:zombies{reason="dead-node"}', value: 7 }

  - name: a token that stays unusable raises an alert, and a blip does not
    interval: 1m
    input_series:
      - { series: 'consul_shim_fallback_token_ok{instance="a"}', values: 1 0 1 0 0 0 1 }
    alert_rule_test:
      - { alertname: ConsulShimTokenUnusable, eval_time: 4m }
      - alertname: ConsulShimTokenUnusable
        eval_time: 5m
        exp_alerts:
          - exp_labels: { instance: a, severity: critical }
            exp_annotations:
              summary: The fallback token on a is missing, dead or too weak. Run consul-shim doctor.
      - { alertname: ConsulShimTokenUnusable, eval_time: 6m }

  - name: a token raises an alert in its last week
    interval: 1m
    input_series:
      # A week and ten minutes.
      - { series: 'consul_shim_fallback_token_expiry_timestamp_seconds{instance="a"}', values: 605400+0x20 }
    alert_rule_test:
      - { alertname: ConsulShimTokenExpiresSoon, eval_time: 10m }
      - alertname: ConsulShimTokenExpiresSoon
        eval_time: 20m
        exp_alerts:
          - exp_labels: { instance: a, severity: warning }
            exp_annotations:
              summary: The fallback token on a expires within a week. Replace its file.

  - name: a roll-out that is left unfinished raises alerts
    interval: 4m
    input_series:
      - { series: 'consul_shim_dry_run{instance="a"}', values: 1+0x3000 }
      - { series: 'consul_shim_dry_run{instance="b"}', values: 0+0x3000 }
      - { series: 'consul_shim_build_info{instance="a", version="1"}', values: 1+0x3000 }
      - { series: 'consul_shim_build_info{instance="b", version="2"}', values: 1+0x500 }
    alert_rule_test:
      - { alertname: ConsulShimVersionsDiffer, eval_time: 23h }
      - alertname: ConsulShimVersionsDiffer
        eval_time: 25h
        exp_alerts:
          - exp_labels: { severity: info }
            exp_annotations:
              summary: The fleet has run several versions of the shim for a day. An upgrade may have stalled.
      - { alertname: ConsulShimVersionsDiffer, eval_time: 2d }
      - { alertname: ConsulShimLeftInDryRun, eval_time: 6d }
      - alertname: ConsulShimLeftInDryRun
        eval_time: 8d
        exp_alerts:
          - exp_labels: { instance: a, severity: warning }
            exp_annotations:
              summary: The shim on a has been in a dry run for a week, and repairs nothing.

  - name: a lost entry of the history raises an alert
    interval: 1m
    input_series:
      - { series: 'consul_shim_lost_history_entries_total{instance="a"}', values: 0 0 3 }
    alert_rule_test:
      - { alertname: ConsulShimHistoryIncomplete, eval_time: 1m }
      - alertname: ConsulShimHistoryIncomplete
        eval_time: 2m
        exp_alerts:
          - exp_labels: { instance: a, severity: warning }
            exp_annotations:
              summary: The history on a lacks some instances that have left. The log has the cause.

  - name: unusable settings raise an alert until they are mended
    interval: 1m
    input_series:
      - { series: 'consul_shim_settings_ok{instance="a"}', values: 1 0 0 0 1 }
    alert_rule_test:
      - { alertname: ConsulShimSettingsUnusable, eval_time: 0m }
      - alertname: ConsulShimSettingsUnusable
        eval_time: 3m
        exp_alerts:
          - exp_labels: { instance: a, severity: critical }
            exp_annotations:
              summary: The settings on a are unusable, and the last ones that worked are in force. Run consul-shim validate.
      - { alertname: ConsulShimSettingsUnusable, eval_time: 4m }

  - name: a restart that is forgotten raises an alert
    interval: 1m
    input_series:
      - { series: 'consul_shim_needs_restart{instance="a"}', values: 1+0x90 }
    alert_rule_test:
      - { alertname: ConsulShimNeedsRestart, eval_time: 30m }
      - alertname: ConsulShimNeedsRestart
        eval_time: 70m
        exp_alerts:
          - exp_labels: { instance: a, severity: warning }
            exp_annotations:
              summary: The shim on a has new settings that only a restart applies. Its health names them.

  - name: a long pause raises one alert for the fleet, although a shim restarts
    interval: 1m
    input_series:
      - { series: 'consul_shim_paused{instance="a"}', values: 0 1x30 stale 1x40 }
      - { series: 'consul_shim_paused{instance="b"}', values: 0 1x70 }
    alert_rule_test:
      - { alertname: ConsulShimLongPause, eval_time: 55m }
      - alertname: ConsulShimLongPause
        eval_time: 65m
        exp_alerts:
          - exp_labels: { severity: warning }
            exp_annotations:
              summary: The fleet has been paused for an hour, so dead instances take traffic. consul-shim status says who paused it, and why.
