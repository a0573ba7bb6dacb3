executor: cluster-generic
cluster-generic-submit-cmd: >-
  uem submit --name {name:q}
  --on cpus={threads}/mem={resources.mem_mb}M/time={resources.runtime}m/{resources.terms:q}
cluster-generic-status-cmd: uem status --verdict
cluster-generic-cancel-cmd: uem-cancel
default-resources:
  mem_mb: 1000
  runtime: 60
  terms: "''"
jobs: 100
cores: 64
seconds-between-status-checks: 1
