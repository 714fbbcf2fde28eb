apiVersion: 1

providers:
  - name: otel-claude
    folder: Claude
    type: file
    allowUiUpdates: true
    updateIntervalSeconds: 30
    options:
      path: /etc/grafana/dashboards
