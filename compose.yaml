# docs/operations.md explains the settings. `just compose` writes .env and starts this.

x-environment: &environment
  TIDEGATE_NATS: nats://tidegate:${NATS_PASSWORD:?set it in .env}@nats:4222
  TIDEGATE_MAX_STORE: ${TIDEGATE_MAX_STORE:-8GiB}
  TIDEGATE_HEALTH_PORT: "8081"

x-project: &project ${TIDEGATE_PROJECT:-./examples/shop}:/project

x-service: &service
  build: .
  init: true
  user: ${TIDEGATE_USER:-1000:1000}
  restart: unless-stopped
  stop_grace_period: 15s
  environment: *environment
  volumes: [*project]
  depends_on:
    nats: { condition: service_healthy }
  healthcheck: &healthcheck
    test: [CMD, python, -c, "import urllib.request as r; r.urlopen('http://127.0.0.1:8081/readyz')"]
    interval: 5s
    timeout: 4s
    start_period: 20s

services:
  nats:
    image: nats:2.12.15-alpine
    command: [--config, /etc/nats/tidegate.conf]
    restart: unless-stopped
    environment:
      # In quotes, or the broker would read a password that starts with a digit as a number.
      NATS_PASSWORD: '"${NATS_PASSWORD:?set it in .env}"'
    volumes:
      - ./deploy/nats.conf:/etc/nats/tidegate.conf:ro
      - log:/data
    healthcheck:
      test: [CMD, wget, -q, -O, /dev/null, "http://127.0.0.1:8222/healthz"]
      interval: 2s
      start_period: 60s

  gateway:
    <<: *service
    command: [serve, gateway]
    environment:
      <<: *environment
      TIDEGATE_ADMIN_TOKEN: ${TIDEGATE_ADMIN_TOKEN:?set it in .env}
    ports: ["127.0.0.1:${TIDEGATE_PORT:-8080}:8080"]
    volumes: [*project, "gateway:/data"]
    healthcheck:
      <<: *healthcheck
      test: [CMD, python, -c, "import urllib.request as r; r.urlopen('http://127.0.0.1:8080/readyz')"]

  scheduler:
    <<: *service
    command: [serve, scheduler]

  runner:
    <<: *service
    command: [serve, runner]
    volumes: [*project, "runner:/data"]

  queue:
    <<: *service
    command: [serve, queue]

  apply:
    <<: *service
    command: [apply]
    restart: "no"
    environment:
      TIDEGATE_URL: http://gateway:8080
      TIDEGATE_ADMIN_TOKEN: ${TIDEGATE_ADMIN_TOKEN:?set it in .env}
    depends_on:
      gateway: { condition: service_healthy }
    healthcheck: { disable: true }

volumes:
  log:
  gateway:
  runner:
