apiVersion: 1
providers:
  - {name: buzz-gateway, type: file, options: {path: /etc/grafana/dashboards}}
