groups:
  - name: rushlight
    rules:
      - alert: RushlightDown
        expr: up{job="rushlight"} < 1
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.instance }} does not answer."

      - alert: RushlightFailing
        expr: >-
          sum by (model) (rate(rushlight_requests_total{outcome="failed"}[5m]))
          / sum by (model) (rate(rushlight_requests_total[5m])) > 0.01
        for: 5m
        labels: { severity: critical }
        annotations:
          summary: "Over 1% of requests to {{ $labels.model }} fail. The server's log has the cause."

      - alert: RushlightOverloaded
        expr: sum by (model) (rate(rushlight_requests_total{outcome="overloaded"}[5m])) > 0
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.model }} is turning requests away. Add capacity, or restart it if /health fails."

      - alert: RushlightSlowFirstToken
        expr: >-
          histogram_quantile(0.95, sum by (model, le) (rate(rushlight_time_to_first_token_seconds_bucket[5m]))) > 10
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "One in twenty requests to {{ $labels.model }} waits over 10 s for its first token."

      - alert: RushlightCacheStarved
        expr: sum by (model) (rate(rushlight_preemptions_total[5m])) > 0.05
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.model }} keeps recomputing replies for lack of cache. Raise --cache-mb."
