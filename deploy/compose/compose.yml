# The gateway, Prometheus and Grafana beside a relay that runs from Buzz's own Compose file. See docs/reference/deployment.md.
name: buzz-gateway

services:
  gateway:
    image: ${GATEWAY_IMAGE:-buzz-gateway}
    # Built here. A public image of this name would be a stranger's.
    pull_policy: never
    env_file: gateway.env
    environment:
      BUZZ_GATEWAY_AGENTS_DIR: /etc/buzz-gateway/agents
    volumes:
      - data:/data
      - ./agents:/etc/buzz-gateway/agents:ro
    networks: [relay, scrape]
    read_only: true
    tmpfs: ["/tmp:mode=1777,exec"]
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]
    # BUZZ_GATEWAY_STOP_GRACE, 15 s to wind down, and a margin.
    stop_grace_period: 45s
    restart: unless-stopped

  prometheus:
    image: prom/prometheus:v3.5.0
    volumes:
      - prometheus:/prometheus
      - ../prometheus/prometheus.yml:/etc/prometheus/prometheus.yml:ro
      - ../helm/buzz-gateway/alerts.yml:/etc/prometheus/alerts.yml:ro
    ports: ["127.0.0.1:9090:9090"]
    networks: [scrape, dashboards]
    restart: unless-stopped

  # It shares no network with the workers. The first login is admin, admin.
  grafana:
    image: grafana/grafana:12.1.0
    volumes:
      - grafana:/var/lib/grafana
      - ../grafana/datasource.yml:/etc/grafana/provisioning/datasources/buzz-gateway.yml:ro
      - ../grafana/provider.yml:/etc/grafana/provisioning/dashboards/buzz-gateway.yml:ro
      - ../grafana/dashboard.json:/etc/grafana/dashboards/buzz-gateway.json:ro
    ports: ["127.0.0.1:3001:3000"]
    networks: [dashboards]
    restart: unless-stopped

volumes:
  data:
  prometheus:
  grafana:

networks:
  relay:
    name: ${RELAY_NETWORK:-buzz-prod_buzz-net}
    external: true
  scrape:
  dashboards:
