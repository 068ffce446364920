# Example Prometheus rules for rdsd. They assume that its scrape job is named rdsd.
# docs/operations.md has the remedies.
groups:
  - name: rdsd
    rules:
      - alert: RdsdDown
        expr: up{job="rdsd"} == 0
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: "rdsd on {{ $labels.instance }} does not answer"
          description: "See `systemctl status rdsd` and `journalctl -u rdsd`."

      - alert: RdsdRestarting
        expr: changes(rdsd_start_time_seconds[15m]) > 2
        labels: { severity: warning }
        annotations:
          summary: "rdsd on {{ $labels.instance }} keeps restarting"
          description: "See `journalctl -u rdsd`."

      - alert: RdsdAddressNotServed
        expr: rdsd_listener_up == 0
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.local }} takes no connections"
          description: "`rdsd-info -l` says what it is waiting for."

      - alert: RdsdPeerUnreachable
        expr: rdsd_connection_up == 0 and rdsd_connection_queued_bytes > 0
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: "Messages from {{ $labels.local }} wait for {{ $labels.remote }}"
          description: "`rdsd-info -d --peer {{ $labels.remote }}` has the reason and advice."

      - alert: RdsdConnectionsDropping
        expr: increase(rdsd_drops_total{reason!~"user_reset|reconfigured|conn_destroy|daemon_restart"}[10m]) > 5
        labels: { severity: warning }
        annotations:
          summary: "Connections of {{ $labels.instance }} keep dropping with {{ $labels.reason }}"
          description: "`rdsd-info -d` has the peers and advice."

      - alert: RdsdMessagesDiscarded
        expr: >
          increase(rdsd_send_drop_linger_total[10m])
          + increase(rdsd_send_drop_unreachable_total[10m])
          + increase(rdsd_recv_drop_no_room_total[10m]) > 0
        labels: { severity: critical }
        annotations:
          summary: "rdsd on {{ $labels.instance }} gave up on messages"
          description: "`rdsd-info -c` shows which drop counter rose."

      - alert: RdsdSlowReader
        expr: rdsd_sockets_congested > 0
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "An application on {{ $labels.instance }} is not reading"
          description: "`rdsd-info -k` names the process."

      - alert: RdsdConnectionPaused
        expr: rdsd_connection_paused == 1
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: "A full port holds up everything from {{ $labels.remote }}"
          description: "`rdsd-info -k` names the process that is not reading."

      - alert: RdsdAtALimit
        expr: increase(rdsd_limit_refusals_total[10m]) > 0
        labels: { severity: warning }
        annotations:
          summary: "rdsd on {{ $labels.instance }} refuses requests"
          description: "The log names the limit."

      - alert: RdsdBondedPortDown
        expr: rdsd_bonded_port_up == 0
        for: 1m
        labels: { severity: warning }
        annotations:
          summary: "Bonding on {{ $labels.instance }} cannot use {{ $labels.port }}"
          description: "`rdsd-info -b` shows where the addresses are. Check the cable and switch port."

      - alert: RdsdCertificateExpiring
        expr: (rdsd_tls_expiry_timestamp_seconds - time()) > 0 < 14 * 86400
        labels: { severity: warning }
        annotations:
          summary: "tls.{{ $labels.file }} on {{ $labels.instance }} expires in {{ $value | humanizeDuration }}"
          description: "Replace the file, then run `rds-ctl reload`."

      - alert: RdsdCertificateExpired
        expr: rdsd_tls_expiry_timestamp_seconds <= time()
        labels: { severity: critical }
        annotations:
          summary: "tls.{{ $labels.file }} on {{ $labels.instance }} has expired"
          description: "Replace the file, then run `rds-ctl reload`."
