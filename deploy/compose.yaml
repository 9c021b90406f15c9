# Two replicas on a durable Redis. Make the two secret files first: see docs/deploy.md.
name: relfeed

x-replica: &replica
  build:
    context: ..
    dockerfile: deploy/Dockerfile
  environment:
    RELFEED_REDIS_URL: redis://redis:6379
    RELFEED_REDIS_PASSWORD_FILE: /run/secrets/redis-password
    RELFEED_API_KEYS_FILE: /run/secrets/api-keys
    RELFEED_WORKERS: ${RELFEED_WORKERS:-2}
    RELFEED_CACHE_SIZE: 512MiB
  secrets: [api-keys, redis-password]
  networks:
    default:
      aliases: [relfeed] # one name for both replicas
    store:
  depends_on:
    redis:
      condition: service_healthy
  read_only: true
  tmpfs: [/tmp]
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  stop_grace_period: 30s
  restart: unless-stopped

services:
  relfeed-1:
    <<: *replica
    ports: ["127.0.0.1:50051:50051"]

  relfeed-2:
    <<: *replica
    ports: ["127.0.0.1:50052:50051"]

  redis:
    image: redis:8
    user: redis
    command:
      - sh
      - -ec
      - >-
        password=$$(cat /run/secrets/redis-password);
        exec redis-server --requirepass "$${password:?the file redis-password is empty}"
        --appendonly yes --appendfsync always --save ""
        --maxmemory ${REDIS_MAXMEMORY:-2gb} --maxmemory-policy noeviction
    healthcheck:
      test: [CMD-SHELL, "REDISCLI_AUTH=$$(cat /run/secrets/redis-password) redis-cli ping | grep -q PONG"]
      interval: 2s
      start_period: 5m # loading a large append-only file
    secrets: [redis-password]
    volumes: ["redis:/data"]
    networks: [store]
    read_only: true
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]
    restart: unless-stopped

networks:
  store:
    internal: true

volumes:
  redis:

secrets:
  api-keys:
    file: secrets/api-keys
  redis-password:
    file: secrets/redis-password
