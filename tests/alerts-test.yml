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
