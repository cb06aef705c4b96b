# Runs Redis, the service and the learner on one machine. It needs two secrets in .env: see
# docs/guides/containers.md.
name: bayesctr

x-hardened: &hardened
  read_only: true
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  logging:
    driver: local  # Unlike the default driver, it rotates its files.

x-bayesctr: &bayesctr
  <<: *hardened
  image: bayesctr-serving:local
  pull_policy: never
  tmpfs: [/tmp]
  env_file:
    - path: .env
      required: false
  depends_on:
    redis:
      condition: service_healthy

x-settings: &settings
  BAYESCTR_REDIS_URL: redis://redis:6379
  BAYESCTR_REDIS_PASSWORD: &password ${BAYESCTR_REDIS_PASSWORD:?set it to a long random string in .env}
  BAYESCTR_ARCHIVE: /data/archive

services:
  redis:
    <<: *hardened
    image: docker.io/library/redis:7.4-alpine
    user: redis
    command:
      [redis-server, --requirepass, *password, --appendonly, "yes", --maxmemory-policy, noeviction]
    environment:
      REDISCLI_AUTH: *password
    volumes: ["redis:/data"]
    healthcheck:
      test: redis-cli ping | grep -q PONG
      interval: 2s
      start_period: 10m  # Redis responds only after it has loaded its data.
    restart: unless-stopped

  service:
    <<: *bayesctr
    build: .
    pull_policy: build
    command: [serve, --host, 0.0.0.0, --workers, "${SERVICE_WORKERS:-1}"]
    environment:
      <<: *settings
      BAYESCTR_API_KEY: ${BAYESCTR_API_KEY:?set it to a long random string in .env}
    ports: ["${SERVICE_ADDRESS:-127.0.0.1:8000}:8000"]
    healthcheck:
      # /readyz would fail until the first model is published.
      test: [CMD, python, -c, "import urllib.request as u; u.urlopen('http://127.0.0.1:8000/healthz')"]
      interval: 10s
      start_period: 5m
    stop_grace_period: 30s  # The service drains connections for up to 20 s.
    restart: unless-stopped

  learner:
    <<: *bayesctr
    command: [update]
    environment: *settings
    volumes: ["data:/data"]
    stop_grace_period: 30s
    restart: unless-stopped

  # Runs any other command, as in: docker compose run --rm job retrain
  job:
    <<: *bayesctr
    profiles: [job]
    environment:
      <<: *settings
      XDG_CACHE_HOME: /data/cache  # Stores checkpoints on the volume instead of the tmpfs.
    working_dir: /data
    volumes: ["data:/data"]

volumes:
  redis:
  data:
