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
