apiVersion: 1
providers:
  - name: Rushlight
    type: file
    options: { path: /etc/grafana/dashboards }
