# Prometheus alert rules for snug's cache guard. The runbook is in operations.md.
groups:
  - name: snug
    rules:
      - alert: SnugCacheViolation
        expr: increase(vllm:snug_violations_total[10m]) > 0
        labels:
          severity: page
        annotations:
          summary: "A request to {{ $labels.model_name }} on {{ $labels.instance }} broke the cache rule '{{ $labels.rule }}'."
      - alert: SnugGuardSilent
        expr: >-
          rate(vllm:generation_tokens_total[10m]) > 0
          and rate(vllm:snug_pages_checked_total[10m]) == 0
        for: 10m
        labels:
          severity: ticket
        annotations:
          summary: "{{ $labels.instance }} generates tokens, but its cache guard checks no page."
      - alert: SnugScrubSlow
        expr: vllm:snug_scrub_seconds > 300  # Five times the default scrub_seconds.
        for: 15m
        labels:
          severity: ticket
        annotations:
          summary: "A scrub on {{ $labels.instance }} takes {{ $value | humanizeDuration }}, so changed bytes are found late."
