# docker compose -f config/compose.yaml up
# Every port is published on loopback only, and Grafana can be viewed without logging in.
name: rushlight

services:
  rushlight:
    build:
      context: ..
      dockerfile: Containerfile
      args:
        TORCH_SOURCE: ${TORCH_SOURCE:-}
        MODEL: HuggingFaceTB/SmolLM2-360M-Instruct
    environment:
      RUSHLIGHT_API_KEY: ${RUSHLIGHT_API_KEY:-}
    ports: ["127.0.0.1:8000:8000"]
    volumes: ["data:/data"]
    stop_grace_period: 30s # longer than --drain-seconds
    restart: unless-stopped

  prometheus:
    image: prom/prometheus:v3.5.0
    ports: ["127.0.0.1:9090:9090"]
    volumes: ["./prometheus:/etc/prometheus:ro"]

  grafana:
    image: grafana/grafana:12.1.0
    environment:
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_ANALYTICS_REPORTING_ENABLED: "false"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/dashboards/rushlight.json
    ports: ["127.0.0.1:3000:3000"]
    volumes:
      - ./grafana/datasources.yml:/etc/grafana/provisioning/datasources/rushlight.yml:ro
      - ./grafana/dashboards.yml:/etc/grafana/provisioning/dashboards/rushlight.yml:ro
      - ./grafana/dashboard.json:/etc/grafana/dashboards/rushlight.json:ro

volumes:
  data:
