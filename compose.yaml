# Two profiles: `just compose` starts "single", and `just compose-cluster` starts "cluster".
# The profile "" is in force when none is named, so a plain `docker compose up` starts "single".
# docs/operations/deployment.md explains the settings.

x-environment: &environment
  TIDEGATE_NATS: nats://tidegate:${NATS_PASSWORD:?set it in .env}@nats:4222
  TIDEGATE_MAX_STORE: ${TIDEGATE_MAX_STORE:-8GiB}
  TIDEGATE_HEALTH_PORT: "8081"
  # Keep stop_grace_period 15 s above this, or Docker kills a runner that still waits for steps.
  TIDEGATE_STOP_TIMEOUT: 30s

x-project: &project ${TIDEGATE_PROJECT:-./examples/shop}:/project

x-service: &service
  profiles: ["", single]
  build: .
  init: true
  user: ${TIDEGATE_USER:-1000:1000}
  restart: unless-stopped
  stop_grace_period: 45s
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
  nats: &nats
    profiles: ["", single]
    image: nats:2.15.1-alpine
    command: [--config, /etc/nats/tidegate.conf]
    restart: unless-stopped
    environment:
      # In quotes, or the broker would read a password that starts with a digit as a number.
      NATS_PASSWORD: &nats-password '"${NATS_PASSWORD:?set it in .env}"'
    volumes:
      - ./deploy/nats.conf:/etc/nats/tidegate.conf:ro
      - log:/data
    healthcheck:
      # After a failed write, nats-server stores nothing in that stream until it is restarted.
      test:
        - CMD-SHELL
        - >-
          said=$$(printf 'GET /healthz HTTP/1.0\r\n\r\n' | nc 127.0.0.1 8222);
          case $$said in *'write error'*) kill 1;; esac;
          case $$said in *'"ok"'*) true;; *) false;; esac
      interval: 2s
      start_period: 60s

  gateway:
    <<: *service
    command: [serve, gateway]
    environment:
      <<: *environment
      TIDEGATE_ADMIN_TOKEN: &admin-token ${TIDEGATE_ADMIN_TOKEN:?set it in .env}
      TIDEGATE_PUBLIC_URL: ${TIDEGATE_PUBLIC_URL:-}
    ports: ["127.0.0.1:${TIDEGATE_PORT:-8080}:8080"]
    volumes: [*project, "gateway:/data"]
    healthcheck: &gateway-healthcheck
      <<: *healthcheck
      test: [CMD, python, -c, "import urllib.request as r; r.urlopen('http://127.0.0.1:8080/readyz')"]

  scheduler:
    <<: *service
    command: [serve, scheduler]
    volumes: [*project, "scheduler:/data"]

  runner:
    <<: *service
    command: [serve, runner]
    volumes: [*project, "runner:/data"]
    depends_on:
      nats: { condition: service_healthy }
      # Compose stops in the reverse order, so the gateway accepts until the runner has ended.
      gateway: { condition: service_started }

  queue:
    <<: *service
    command: [serve, queue]
    volumes: [*project, "queue:/data"]

  apply: &apply
    <<: *service
    command: [apply]
    restart: "no"
    environment:
      TIDEGATE_URL: http://gateway:8080
      TIDEGATE_ADMIN_TOKEN: *admin-token
    depends_on:
      gateway: { condition: service_healthy }
    healthcheck: { disable: true }

  # The cluster.

  nats-1: &node
    <<: *nats
    profiles: [cluster]
    command: [--config, /etc/nats/deploy/nats-cluster.conf]
    environment: &node-environment
      NATS_NAME: nats-1
      NATS_PASSWORD: *nats-password
      NATS_ROUTE_LISTEN: '"0.0.0.0:6222"'
      NATS_ROUTE_PASSWORD: '"${NATS_ROUTE_PASSWORD:?set it in .env}"'
      NATS_ROUTES: >-
        ["nats://route:${NATS_ROUTE_PASSWORD}@nats-1:6222",
        "nats://route:${NATS_ROUTE_PASSWORD}@nats-2:6222",
        "nats://route:${NATS_ROUTE_PASSWORD}@nats-3:6222"]
    volumes: ["./deploy:/etc/nats/deploy:ro", "log-1:/data"]

  nats-2:
    <<: *node
    environment: { <<: *node-environment, NATS_NAME: nats-2 }
    volumes: ["./deploy:/etc/nats/deploy:ro", "log-2:/data"]

  nats-3:
    <<: *node
    environment: { <<: *node-environment, NATS_NAME: nats-3 }
    volumes: ["./deploy:/etc/nats/deploy:ro", "log-3:/data"]

  scheduler-1: &scheduler
    <<: &clustered
      <<: *service
      profiles: [cluster]
      environment: &cluster-environment
        <<: *environment
        TIDEGATE_NATS: "nats://tidegate:${NATS_PASSWORD}@nats-1:4222,\
          nats://tidegate:${NATS_PASSWORD}@nats-2:4222,\
          nats://tidegate:${NATS_PASSWORD}@nats-3:4222"
        TIDEGATE_NATS_MONITOR: http://nats-1:8222,http://nats-2:8222,http://nats-3:8222
        TIDEGATE_REPLICAS: "3"
      depends_on:
        nats-1: { condition: service_healthy }
        nats-2: { condition: service_healthy }
        nats-3: { condition: service_healthy }
    command: [serve, scheduler]
    volumes: [*project, "scheduler-1:/data"]

  scheduler-2:
    <<: *scheduler
    volumes: [*project, "scheduler-2:/data"]

  gateway-1: &gateway
    <<: *clustered
    command: [serve, gateway]
    environment:
      <<: *cluster-environment
      TIDEGATE_ADMIN_TOKEN: *admin-token
      TIDEGATE_PUBLIC_URL: ${TIDEGATE_PUBLIC_URL:-https://localhost:8443}
    volumes: [*project, "gateway-1:/data"]
    healthcheck: *gateway-healthcheck

  gateway-2:
    <<: *gateway
    volumes: [*project, "gateway-2:/data"]

  runner-1: &runner
    <<: *clustered
    command: [serve, runner]
    volumes: [*project, "runner-1:/data"]

  runner-2:
    <<: *runner
    volumes: [*project, "runner-2:/data"]

  queue-1: &queue
    <<: *clustered
    command: [serve, queue]
    volumes: [*project, "queue-1:/data"]

  queue-2:
    <<: *queue
    volumes: [*project, "queue-2:/data"]

  proxy:
    profiles: [cluster]
    image: nginx:1.28-alpine
    restart: unless-stopped
    ports: ["${TIDEGATE_PROXY_ADDRESS:-127.0.0.1:8443}:8443"]
    volumes:
      - ./deploy/nginx.conf:/etc/nginx/conf.d/default.conf:ro
      - ./.tidegate/tls:/etc/nginx/tls:ro
    depends_on: &gateways
      gateway-1: { condition: service_healthy }
      gateway-2: { condition: service_healthy }

  apply-cluster:
    <<: *apply
    profiles: [cluster]
    environment:
      TIDEGATE_URL: http://gateway-1:8080
      TIDEGATE_ADMIN_TOKEN: *admin-token
    depends_on: *gateways

volumes:
  log:
  gateway:
  scheduler:
  runner:
  queue:
  log-1:
  log-2:
  log-3:
  gateway-1:
  gateway-2:
  scheduler-1:
  scheduler-2:
  runner-1:
  runner-2:
  queue-1:
  queue-2:
