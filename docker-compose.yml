# Tokens are made at the first start. Read them with: docker compose exec tailstop tailstop tokens
services:
  tailstop:
    build: .
    init: true
    restart: unless-stopped
    stop_grace_period: 30s
    env_file:
      - path: .env # webhook secrets and the keys that upstreams hold
        required: false
    ports:
      - 127.0.0.1:4317:4317 # OTLP over gRPC
      - 127.0.0.1:4318:4318 # OTLP over HTTP, and the API
      - 127.0.0.1:4319:4319 # gateway
      - 127.0.0.1:8501:8501 # dashboard
    volumes:
      - data:/data
    healthcheck:
      test: [CMD, python, -c, "import urllib.request; urllib.request.urlopen('http://127.0.0.1:4318/healthz', timeout=5)"]
      interval: 10s
      start_period: 30s

volumes:
  data:
