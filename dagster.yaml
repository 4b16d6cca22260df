telemetry:
  enabled: false

run_monitoring:
  enabled: true

# Suites of a cluster that share a route take turns on it.
concurrency:
  runs:
    tag_concurrency_limits:
      - key: eval-pipeline/route
        value: {applyLimitPerUniqueValue: true}
        limit: 1
