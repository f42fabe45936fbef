# PostgreSQL, a server, a controller and a trainer on one host. docs/operations.md has the first steps.
name: spar

x-spar: &spar
  image: spar
  build: ..
  restart: unless-stopped
  init: true
  depends_on:
    ledger: {condition: service_healthy}
  volumes: [workspace:/workspace]
  healthcheck: {disable: true}
  environment:
    PGPASSWORD: ${POSTGRES_PASSWORD:?choose a password}
    SPAR_STORAGE__LEDGER: postgresql://spar@ledger/spar
    SPAR_SERVER__HOST: 0.0.0.0
    SPAR_OPERATOR__HOST: 0.0.0.0
    SPAR_LOG_FORMAT: json

services:
  ledger:
    image: postgres:17
    restart: unless-stopped
    environment:
      POSTGRES_USER: spar
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:?choose a password}
    volumes: [ledger:/var/lib/postgresql/data]
    healthcheck:
      test: [CMD, pg_isready, --host=127.0.0.1, --username=spar]
      interval: 2s
      retries: 30
  serve:
    <<: *spar
    command: [serve]
    ports: ["127.0.0.1:8000:8000"]
    healthcheck: {}
  control:
    <<: *spar
    command: [control, --port, "8400"]
    ports: ["127.0.0.1:8400:8400"]
  train:
    <<: *spar
    command: [train]

volumes:
  ledger:
  workspace:
