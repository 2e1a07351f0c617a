# Prometheus rules. Scrape /_shim/metrics with the job name consul-shim.
groups:
  - name: consul-shim
    rules:
      # Every shim counts the same dead nodes, so those are taken once.
      - record: consul_shim:zombies
        expr: >
          sum by (reason) (consul_shim_suspect_instances{reason!="dead-node"})
          or max by (reason) (consul_shim_suspect_instances{reason="dead-node"})

      - alert: ConsulShimDown
        expr: up{job="consul-shim"} == 0
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: The shim on {{ $labels.instance }} cannot be scraped, so its clients may be cut off from Consul.

      - alert: ConsulShimCannotReachAgent
        expr: rate(consul_shim_upstream_errors_total{cause!="limit"}[2m]) > 0
        for: 5m
        labels: { severity: critical }
        annotations:
          summary: Requests on {{ $labels.instance }} get 502 ({{ $labels.cause }}). Run consul-shim doctor.

      - alert: ConsulShimNearConnectionLimit
        expr: consul_shim_upstream_connections_from_one_address > 0.7 * consul_shim_upstream_connection_limit
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: Blocking queries will soon be refused. Raise the agent's limits.http_max_conns_per_client.

      - alert: ConsulShimRefusesConnections
        expr: increase(consul_shim_refused_connections_total[5m]) > 0
        labels: { severity: warning }
        annotations:
          summary: Raise --max-connections or the file descriptor limit.

      - alert: ConsulShimStoreFailing
        expr: consul_shim_store_ok == 0
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: The state directory on {{ $labels.instance }} cannot be used, so the shim repairs from memory. Run consul-shim status.

      - alert: ConsulShimSettingsUnusable
        expr: consul_shim_settings_ok == 0
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: The settings on {{ $labels.instance }} are unusable, and the last ones that worked are in force. Run consul-shim validate.

      - alert: ConsulShimNeedsRestart
        expr: consul_shim_needs_restart == 1
        for: 1h
        labels: { severity: warning }
        annotations:
          summary: The shim on {{ $labels.instance }} has new settings that only a restart applies. Its health names them.

      - alert: ConsulShimStoreFull
        expr: increase(consul_shim_store_overflows_total[15m]) > 0
        labels: { severity: warning }
        annotations:
          summary: The {{ $labels.table }} table is full. The log names the setting to raise.

      - alert: ConsulShimRemovalStuck
        expr: consul_shim_stuck_removals > 0
        for: 15m
        labels: { severity: warning }
        annotations:
          summary: A dead instance may be taking traffic. Run consul-shim status.

      - alert: ConsulShimRemovalDropped
        expr: increase(consul_shim_dropped_removals_total[15m]) > 0
        labels: { severity: warning }
        annotations:
          summary: A deregister got 200, and its instance was then left in place ({{ $labels.reason }}). The log names it.

      - alert: ConsulShimRemovalAboutToExpire
        expr: consul_shim_oldest_pending_removal_age_seconds > 66 * 3600
        labels: { severity: info }
        annotations:
          summary: An agent has been away for nearly 72 hours, and will restore its services if it returns later.

      - alert: ConsulShimLongEjection
        expr: consul_shim_oldest_ejection_age_seconds > 3600
        labels: { severity: warning }
        annotations:
          summary: An instance on {{ $labels.instance }} has been out of traffic for an hour. Start its app or deregister it; consul-shim status names it.

      - alert: ConsulShimCannotEject
        expr: consul_shim_can_eject == 0
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: The shim on {{ $labels.instance }} cannot keep dead instances out of traffic. Run consul-shim status.

      - alert: ConsulShimBrakeHolds
        expr: consul_shim_reap_brake == 1
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: Too much looks dead at once from {{ $labels.instance }}, so nothing is reaped. Run consul-shim status.

      - alert: ConsulShimReloadFailed
        expr: increase(consul_shim_reloads_total{outcome="failed", what!="settings"}[15m]) > 0
        labels: { severity: warning }
        annotations:
          summary: A new {{ $labels.what }} file is unusable, and the last good one is still in use.

      - alert: ConsulShimTokenUnusable
        expr: consul_shim_fallback_token_ok == 0
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: The fallback token on {{ $labels.instance }} is missing, dead or too weak. Run consul-shim doctor.

      - alert: ConsulShimTokenExpiresSoon
        expr: consul_shim_fallback_token_expiry_timestamp_seconds - time() < 7 * 24 * 3600
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: The fallback token on {{ $labels.instance }} expires within a week. Replace its file.

      - alert: ConsulShimLeftInDryRun
        expr: consul_shim_dry_run == 1
        for: 7d
        labels: { severity: warning }
        annotations:
          summary: The shim on {{ $labels.instance }} has been in a dry run for a week, and repairs nothing.

      - alert: ConsulShimLongPause
        expr: max(consul_shim_paused) == 1
        for: 1h
        labels: { severity: warning }
        annotations:
          summary: The fleet has been paused for an hour, so dead instances take traffic. consul-shim status says who paused it, and why.

      - alert: ConsulShimCannotReadPause
        expr: consul_shim_can_read_pause == 0
        for: 1h
        labels: { severity: warning }
        annotations:
          summary: The shim on {{ $labels.instance }} would not obey a pause. Run consul-shim doctor.

      - alert: ConsulShimVersionsDiffer
        expr: count(count by (version) (consul_shim_build_info)) > 1
        for: 1d
        labels: { severity: info }
        annotations:
          summary: The fleet has run several versions of the shim for a day. An upgrade may have stalled.

      - alert: ConsulShimHistoryIncomplete
        expr: increase(consul_shim_lost_history_entries_total[15m]) > 0
        labels: { severity: warning }
        annotations:
          summary: The history on {{ $labels.instance }} lacks some instances that have left. The log has the cause.
