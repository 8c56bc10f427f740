# One machine: Redis, a coordinator and an agent. /shared in the containers is ./shared, which uid 1000 must own.
#   export STAGEWARD_TOKEN=$(openssl rand -hex 32)
#   export STAGEWARD_AGENT_TOKEN=$(printf 'stageward agent' | openssl dgst -sha256 -hmac "$STAGEWARD_TOKEN" -r | cut -d' ' -f1)
#   docker compose -f deploy/compose.yaml up --build
name: stageward

x-image: &image
  image: stageward
  build: {context: .., dockerfile: deploy/Dockerfile}
  restart: unless-stopped
  volumes: ["./shared:/shared"]

services:
  redis:
    image: redis:7
    command: [redis-server, --appendonly, "yes", --appendfsync, always]
    restart: unless-stopped
    volumes: ["redis:/data"]
    networks: [store]

  coordinator:
    <<: *image
    command: [coordinator, --http, "0.0.0.0:7410", --grpc, "0.0.0.0:7411", --public-url, "http://127.0.0.1:7410", --json]
    environment:
      STAGEWARD_TOKEN: ${STAGEWARD_TOKEN:?see the top of this file}
      STAGEWARD_REDIS: redis://redis:6379/0
    ports: ["127.0.0.1:7410:7410"]
    networks: [default, store]
    depends_on: [redis]

  agent:
    <<: *image
    command: [worker, --coordinator, "coordinator:7411", --name, node-0, --json]
    environment:
      STAGEWARD_TOKEN: ${STAGEWARD_AGENT_TOKEN:?see the top of this file}
    shm_size: 2gb
    ulimits: {memlock: -1}  # RDMA locks the memory that it sends from.
    stop_grace_period: 10m
    # With GPUs, add:  gpus: all
    # With InfiniBand, add:  devices: [/dev/infiniband]

networks:
  store: {internal: true}

volumes:
  redis:
