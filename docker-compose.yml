# Needs Compose 2.24 or later.
# Tokens are made at the first start. Read them with: docker compose exec tailstop tailstop tokens
# `docker compose --profile fleet up` adds PostgreSQL, ClickHouse and a second collector: see docs/fleet.md.
x-image: &image
  build: .
  init: true
  env_file:
    - path: .env # webhook secrets and the keys that upstreams hold
      required: false
  volumes:
    - data:/data

x-collector: &collector
  <<: *image
  restart: unless-stopped
  stop_grace_period: 30s
  # `export` with nothing after it would print the whole environment, so each list is checked first.
  entrypoint:
    - sh
    - -ec
    - |
      if test -f fleet.env; then fleet=$$(cat fleet.env); export $${fleet:?}; fi
      tokens=$$(tailstop tokens)
      export $${tokens:?}
      exec "$$@"
    - sh
  command: [tailstop, up, --host, 0.0.0.0]
  depends_on:
    postgres: {condition: service_healthy, required: false}
    clickhouse: {condition: service_healthy, required: false}
  healthcheck:
    test: [CMD, python, -c, "import urllib.request; urllib.request.urlopen('http://127.0.0.1:4318/healthz', timeout=5)"]
    interval: 10s
    start_period: 30s

x-database: &database
  profiles: [fleet]
  restart: unless-stopped
  stop_grace_period: 60s
  depends_on:
    fleet-setup: {condition: service_completed_successfully}

services:
  tailstop:
    <<: *collector
    ports:
      - 127.0.0.1:4317:4317 # OTLP over gRPC
      - 127.0.0.1:4318:4318 # OTLP over HTTP, and the API
      - 127.0.0.1:4319:4319 # gateway
      - 127.0.0.1:8501:8501 # dashboard

  tailstop-2:
    <<: *collector
    profiles: [fleet]
    environment:
      TAILSTOP_HOME: /data/second
      TAILSTOP_CONFIG: /data/tailstop.yaml
    ports:
      - 127.0.0.1:4327:4317
      - 127.0.0.1:4328:4318
      - 127.0.0.1:4329:4319
      - 127.0.0.1:8502:8501

  # Makes the databases' passwords once, and writes the settings that both collectors start with.
  fleet-setup:
    <<: *image
    profiles: [fleet]
    command:
      - sh
      - -ec
      - |
        umask 077
        for name in postgres clickhouse; do
          test -s $$name.password || python -c 'import secrets; print(secrets.token_hex(24))' > $$name.password
        done
        touch tailstop.yaml
        {
          tailstop tokens
          echo "TAILSTOP_LEDGER=postgresql://tailstop:$$(cat postgres.password)@postgres/tailstop"
          echo "TAILSTOP_STORE=clickhouse://tailstop:$$(cat clickhouse.password)@clickhouse/tailstop"
        } > fleet.env

  postgres:
    <<: *database
    image: postgres:17
    environment:
      POSTGRES_USER: tailstop
      POSTGRES_PASSWORD_FILE: /tailstop/postgres.password
    volumes:
      - data:/tailstop:ro
      - postgres:/var/lib/postgresql/data
    healthcheck:
      test: [CMD, pg_isready, --host=127.0.0.1, --username=tailstop]
      interval: 5s
      start_period: 60s

  clickhouse:
    <<: *database
    image: clickhouse/clickhouse-server:26.12
    entrypoint: [sh, -ec, 'CLICKHOUSE_PASSWORD=$$(cat /tailstop/clickhouse.password); export CLICKHOUSE_PASSWORD; exec /entrypoint.sh']
    environment:
      CLICKHOUSE_USER: tailstop
    ulimits:
      nofile: 262144
    volumes:
      - data:/tailstop:ro
      - clickhouse:/var/lib/clickhouse
    healthcheck:
      test: [CMD, wget, --quiet, --spider, "http://127.0.0.1:8123/ping"]
      interval: 5s
      start_period: 60s

volumes:
  data:
  postgres:
  clickhouse:
