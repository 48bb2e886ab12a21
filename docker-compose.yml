# Belfry in production, on one machine. docs/operating.md says what to put in .env.

x-belfry: &belfry
  build:
    context: .
    dockerfile: ops/Dockerfile
  init: true
  restart: unless-stopped
  env_file: .env
  environment: &environment
    DATABASE_URL: postgres://belfry:${POSTGRES_PASSWORD:?set it in .env}@postgres:5432/belfry
    CELERY_BROKER_URL: redis://:${REDIS_PASSWORD:?set it in .env}@redis:6379/0
    NATS_URL: nats://belfry:${NATS_PASSWORD:?set it in .env}@nats:4222
    SECRET_KEY: ${SECRET_KEY:?set it in .env}
    ALLOWED_HOSTS: localhost,127.0.0.1,web,${ALLOWED_HOSTS:-}
    SCHEDULER_BASE_URL: ${SCHEDULER_BASE_URL:-http://127.0.0.1:8000}
    SCHEDULER_FLOWER_URL: ${SCHEDULER_FLOWER_URL:-http://127.0.0.1:5555}
  depends_on:
    migrate:
      condition: service_completed_successfully
    redis:
      condition: service_healthy

x-check: &check
  interval: 15s
  timeout: 10s
  start_period: 30s

services:
  postgres:
    image: postgres:15
    restart: unless-stopped
    shm_size: 256m
    environment:
      POSTGRES_USER: belfry
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:?set it in .env}
    volumes:
      - postgres:/var/lib/postgresql/data
    healthcheck:
      <<: *check
      # Over TCP, because the server that first creates the database listens on a socket only.
      test: [CMD, pg_isready, --host=127.0.0.1, --username=belfry]

  # Redis keeps nothing on disk: every task is in PostgreSQL.
  redis:
    image: redis:7-alpine
    restart: unless-stopped
    command: [redis-server, --save, "", --requirepass, "${REDIS_PASSWORD:?set it in .env}"]
    environment:
      REDISCLI_AUTH: ${REDIS_PASSWORD:?set it in .env}
    healthcheck:
      <<: *check
      test: [CMD, redis-cli, -e, ping]

  nats:
    image: nats:2-alpine
    restart: unless-stopped
    command: [nats-server, --http_port=8222, --user=belfry, "--pass=${NATS_PASSWORD:?set it in .env}"]
    healthcheck:
      <<: *check
      test: [CMD, wget, -q, --spider, "http://127.0.0.1:8222/healthz"]

  migrate:
    <<: *belfry
    command: [belfry, migrate, --no-input]
    restart: "no"
    depends_on:
      postgres:
        condition: service_healthy

  web:
    <<: *belfry
    command:
      - waitress-serve
      - --listen=0.0.0.0:8000
      # The port is published on loopback only, so a proxy can only be on this machine.
      - --trusted-proxy=*
      - --trusted-proxy-headers=x-forwarded-for x-forwarded-proto
      - scheduler_project.wsgi:application
    ports:
      - 127.0.0.1:8000:8000
    healthcheck:
      <<: *check
      # Any answer will do. A 503 is about the other services.
      test: [CMD, curl, --silent, --show-error, "http://127.0.0.1:8000/healthz"]

  worker:
    <<: *belfry
    command: [celery, --app=scheduler_project, worker, --loglevel=INFO, --without-gossip, --without-mingle]
    stop_grace_period: 10m
    deploy:
      replicas: 2
    healthcheck:
      <<: *check
      interval: 1m  # Each check starts Django.
      test: [CMD, belfry, alive, worker]

  beat:
    <<: *belfry
    command: [celery, --app=scheduler_project, beat, --loglevel=INFO]
    deploy:
      replicas: 2
    healthcheck:
      <<: *check
      interval: 1m  # Each check starts Django.
      test: [CMD, belfry, alive, beat]

  flower:
    <<: *belfry
    command: [celery, --app=scheduler_project, flower, --address=0.0.0.0, --port=5555]
    environment:
      <<: *environment
      FLOWER_BASIC_AUTH: admin:${FLOWER_PASSWORD:?set it in .env}
    ports:
      - 127.0.0.1:5555:5555
    healthcheck:
      <<: *check
      test: [CMD, curl, --silent, --show-error, --fail, "http://127.0.0.1:5555/healthcheck"]

volumes:
  postgres:
