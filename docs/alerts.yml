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
      - alert: SnugStagingFull
        expr: avg_over_time(vllm:snug_staging_usage_perc[5m]) > 0.9
        for: 5m
        labels:
          severity: ticket
        annotations:
          summary: "The staging buffer of {{ $labels.instance }} is full, so prompts wait for it."
