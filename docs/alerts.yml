# Prometheus alert rules for snug's cache guard. The runbook is in operations.md.
groups:
  - name: snug
    rules:
      - alert: SnugCacheViolation
        # The second half is for a violation that came before the server's first scrape, and so shows no increase.
        expr: >-
          increase(vllm:snug_violations_total[10m]) > 0
          or (vllm:snug_violations_total > 0 unless last_over_time(vllm:snug_violations_total[1d] offset 10m))
        labels:
          severity: page
        annotations:
          summary: "A request to {{ $labels.model_name }} on {{ $labels.instance }} broke the cache rule '{{ $labels.rule }}'."
      - alert: SnugGuardSilent
        # It fires for a server without the guard too. If you run some on purpose, leave them out by a label here.
        expr: >-
          (rate(vllm:generation_tokens_total[10m]) > 0 or rate(vllm:prompt_tokens_total[10m]) > 0)
          unless rate(vllm:snug_pages_checked_total[10m]) > 0
        for: 10m
        labels:
          severity: ticket
        annotations:
          summary: "{{ $labels.instance }} serves requests, but no cache guard checks their blocks."
      - alert: SnugScrubSlow
        expr: vllm:snug_scrub_seconds > 300  # Five times the default scrub_seconds.
        for: 15m
        labels:
          severity: ticket
        annotations:
          summary: "A scrub on {{ $labels.instance }} takes {{ $value | humanizeDuration }}, so changed bytes are found late."
