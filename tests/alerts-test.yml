# For `promtool test rules`. ALERTS lists whatever fires, so anything else that did would show.
rule_files: [../packaging/alerts.yml]
tests:
  - interval: 1m
    input_series:
      - { series: 'rdsd_drops_total{reason="hb_timeout"}', values: 0+1x10 }
      - { series: 'rdsd_drops_total{reason="user_reset"}', values: 0+9x10 }
      - { series: 'rdsd_connection_up{remote="waited-for"}', values: 0+0x10 }
      - { series: 'rdsd_connection_queued_bytes{remote="waited-for"}', values: 64+0x10 }
      - { series: 'rdsd_connection_up{remote="idle"}', values: 0+0x10 }
      - { series: 'rdsd_connection_queued_bytes{remote="idle"}', values: 0+0x10 }
      - { series: rdsd_send_drop_linger_total, values: 0+0x4 1+0x5 }
      - { series: rdsd_send_drop_unreachable_total, values: 0+0x10 }
      - { series: rdsd_recv_drop_no_room_total, values: 0+0x10 }
    promql_expr_test:
      - expr: count without (alertstate, severity) (ALERTS{alertstate="firing"})
        eval_time: 10m
        exp_samples:
          - { labels: '{alertname="RdsdConnectionsDropping", reason="hb_timeout"}', value: 1 }
          - { labels: '{alertname="RdsdPeerUnreachable", remote="waited-for"}', value: 1 }
          - { labels: '{alertname="RdsdMessagesDiscarded"}', value: 1 }

  # The clock starts at 0, so it is 600 when these are judged. 14 days are 1,209,600 seconds.
  - interval: 1m
    input_series:
      - { series: 'rdsd_tls_expiry_timestamp_seconds{instance="a", file="ca"}', values: 1210201+0x10 }
      - { series: 'rdsd_tls_expiry_timestamp_seconds{instance="a", file="certificate"}', values: 1210199+0x10 }
      - { series: 'rdsd_tls_expiry_timestamp_seconds{instance="a", file="crl"}', values: 600+0x10 }
      - { series: 'rdsd_tls_expiry_timestamp_seconds{instance="renewed", file="certificate"}', values: 60+0x4 31536000+0x5 }
    alert_rule_test:
      - alertname: RdsdCertificateExpiring
        eval_time: 10m
        exp_alerts:
          - exp_labels: { severity: warning, instance: a, file: certificate }
            exp_annotations:
              summary: "tls.certificate on a expires in 13d 23h 59m 59s"
              description: "Replace the file, then run `rds-ctl reload`."
      - alertname: RdsdCertificateExpired
        eval_time: 10m
        exp_alerts:
          - exp_labels: { severity: critical, instance: a, file: crl }
            exp_annotations:
              summary: "tls.crl on a has expired"
              description: "Replace the file, then run `rds-ctl reload`."
