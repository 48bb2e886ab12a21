# Prometheus alert rules for Belfry. Every web process reports the whole installation, hence `max`.
groups:
  - name: belfry
    rules:
      - alert: BelfryNotScraped
        expr: absent(belfry_healthy)
        for: 5m
        labels: {severity: critical}
        annotations: {summary: "Belfry's metrics are missing. Its web server or its database may be down."}
      - alert: BelfryUnhealthy
        expr: min(belfry_healthy) == 0
        for: 5m
        labels: {severity: critical}
        annotations: {summary: "Belfry's health check fails. `belfry scheduler health` says why."}
      - alert: BelfryNoWorker
        expr: max(belfry_workers) == 0
        for: 2m
        labels: {severity: critical}
        annotations: {summary: No worker is running.}
      - alert: BelfrySchedulesLate
        expr: max(belfry_schedule_delay_seconds) > 60
        for: 2m
        labels: {severity: critical}
        annotations: {summary: "Schedules are late, so beat is down or not keeping up."}
      - alert: BelfryQueueWaits
        expr: max by (queue) (belfry_queue_wait_seconds) > 300
        for: 10m
        labels: {severity: warning}
        annotations: {summary: "Tasks wait more than five minutes in the queue {{ $labels.queue }}."}
      - alert: BelfryTasksFailing
        expr: |
          (sum by (type) (max by (type, status) (increase(belfry_task_runs_total{status=~"failed|timed_out|lost"}[15m]))) >= 5)
          / sum by (type) (max by (type, status) (increase(belfry_task_runs_total[15m]))) > 0.1
        for: 5m
        labels: {severity: warning}
        annotations: {summary: "More than a tenth of the attempts at {{ $labels.type }} fail."}
      - alert: BelfryJobsFailing
        expr: max(belfry_jobs_failing) > 0
        for: 15m
        labels: {severity: warning}
        annotations: {summary: The last run of an active job has failed.}
