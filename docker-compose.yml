# `docker compose up` serves on 127.0.0.1:8000. Profiles: gpu (port 8001) and monitoring (Grafana on port 3000).
name: opserve

x-hardened: &hardened
  read_only: true
  tmpfs: [/tmp]
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  restart: unless-stopped

x-server: &server
  <<: *hardened
  environment:
    # No key, as the ports are published on loopback only. The list of hosts keeps web pages out.
    OPSERVE_NO_AUTH: "true"
    OPSERVE_ALLOWED_HOSTS: opserve,gpu
    # Passed on if they are set, as in OPSERVE_MODEL=hf://sentence-transformers/all-MiniLM-L6-v2 docker compose up.
    OPSERVE_MODEL:
    OPSERVE_DRAFT:
    OPSERVE_PRECISION:
    HF_TOKEN:
    TMPDIR: /data # for uploaded recordings, as /tmp is memory here
  volumes: ["store:/data"]
  stop_grace_period: 40s # past the drain's 30

services:
  opserve:
    <<: *server
    build: {context: ., target: cpu}
    image: opserve:cpu
    pull_policy: build
    ports: ["127.0.0.1:8000:8000"]

  gpu:
    <<: *server
    profiles: [gpu]
    build: {context: ., target: cuda}
    image: opserve:cuda
    pull_policy: build
    ports: ["127.0.0.1:8001:8000"]
    tmpfs: ["/tmp:exec"] # Triton loads what it compiles from here
    deploy:
      resources:
        reservations:
          devices: [{driver: nvidia, count: 1, capabilities: [gpu]}]

  prometheus:
    <<: *hardened
    profiles: [monitoring]
    image: prom/prometheus:v3.5.0
    ports: ["127.0.0.1:9090:9090"]
    volumes:
      - ./deploy/monitoring/prometheus.yml:/etc/prometheus/prometheus.yml:ro
      - prometheus:/prometheus

  grafana:
    <<: *hardened
    profiles: [monitoring]
    image: grafana/grafana:12.1.0
    depends_on: [prometheus]
    ports: ["127.0.0.1:3000:3000"]
    environment:
      GF_AUTH_ANONYMOUS_ENABLED: "true" # to view; editing needs Grafana's own login
      GF_ANALYTICS_REPORTING_ENABLED: "false"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/dashboards/opserve.json
    volumes:
      - ./deploy/monitoring/grafana-datasource.yml:/etc/grafana/provisioning/datasources/opserve.yml:ro
      - ./deploy/monitoring/grafana-provider.yml:/etc/grafana/provisioning/dashboards/opserve.yml:ro
      - ./deploy/monitoring/dashboard.json:/etc/grafana/dashboards/opserve.json:ro
      - grafana:/var/lib/grafana

volumes:
  store:
  prometheus:
  grafana:
