# STORES=/data/activations GRAFANA_PASSWORD=... docker compose -f deploy/docker/compose.yaml up -d
name: actfeed

services:
  actfeed:
    build:
      context: ../..
      dockerfile: deploy/docker/Dockerfile
    image: actfeed:0.1.0
    command: [serve, /data]
    environment:
      ACTFEED_LISTEN: 0.0.0.0:7440
      ACTFEED_METRICS: 0.0.0.0:7441
      ACTFEED_BULK_PORT: "7443"  # Feeds are told this number, so publish it unchanged.
      ACTFEED_MEMORY: 8GiB
      ACTFEED_LOG_FORMAT: json
      ACTFEED_DRAIN_SECONDS: "20"
      # The ports are published on the host's loopback only. Give the daemon TLS and tokens in place
      # of this before publishing them further.
      ACTFEED_INSECURE: "true"
    ports: ["127.0.0.1:7440:7440", "127.0.0.1:7443:7443"]
    volumes:
      - {type: bind, source: "${STORES:?set STORES to a folder of stores}", target: /data, read_only: true}
      - cache:/var/cache/actfeed
    tmpfs: [/tmp]
    mem_limit: 9g
    read_only: true
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]
    stop_grace_period: 30s
    restart: unless-stopped

  prometheus:
    image: prom/prometheus:v3.5.0
    ports: ["127.0.0.1:9090:9090"]
    volumes:
      - ../prometheus/prometheus.yml:/etc/prometheus/prometheus.yml:ro
      - ../prometheus/alerts.yml:/etc/prometheus/alerts.yml:ro
      - ./targets.yml:/etc/prometheus/targets.yml:ro
      - prometheus:/prometheus
    restart: unless-stopped

  grafana:
    image: grafana/grafana:12.1.0
    environment:
      GF_SECURITY_ADMIN_PASSWORD: ${GRAFANA_PASSWORD:?set GRAFANA_PASSWORD for Grafana's admin user}
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/dashboards/actfeed.json
    ports: ["127.0.0.1:3000:3000"]
    volumes:
      - ../grafana/provisioning:/etc/grafana/provisioning:ro
      - ../grafana/dashboards:/etc/grafana/dashboards:ro
      - grafana:/var/lib/grafana
    depends_on: [prometheus]
    restart: unless-stopped

volumes:
  cache:
  prometheus:
  grafana:
