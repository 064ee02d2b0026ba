# COMPLETIOND_API_KEY=... MODEL_NAME=... docker compose -f docker/eight-gpus/compose.yaml up
name: completiond

x-server: &server
  image: completiond
  environment:
    COMPLETIOND_API_KEY: ${COMPLETIOND_API_KEY:?Set a key for clients to send}
    MODEL_NAME: ${MODEL_NAME:-}
    HF_TOKEN: ${HF_TOKEN:-}
  volumes: ["cache:/cache"]
  ipc: host
  init: true
  restart: unless-stopped
  stop_grace_period: 40s

# The first server downloads the model and compiles its kernels, which the others then find cached.
x-later: &later
  <<: *server
  pull_policy: never
  depends_on: { gpu0: { condition: service_healthy } }

services:
  router:
    image: haproxy:2.6
    ports: ["8000:8000"]
    volumes: ["./haproxy.cfg:/usr/local/etc/haproxy/haproxy.cfg:ro"]
    restart: unless-stopped
  gpu0:
    <<: *server
    build: { context: ../.., dockerfile: docker/gpu.Dockerfile }
    gpus: [{ driver: nvidia, device_ids: ["0"] }]
  gpu1:
    <<: *later
    gpus: [{ driver: nvidia, device_ids: ["1"] }]
  gpu2:
    <<: *later
    gpus: [{ driver: nvidia, device_ids: ["2"] }]
  gpu3:
    <<: *later
    gpus: [{ driver: nvidia, device_ids: ["3"] }]
  gpu4:
    <<: *later
    gpus: [{ driver: nvidia, device_ids: ["4"] }]
  gpu5:
    <<: *later
    gpus: [{ driver: nvidia, device_ids: ["5"] }]
  gpu6:
    <<: *later
    gpus: [{ driver: nvidia, device_ids: ["6"] }]
  gpu7:
    <<: *later
    gpus: [{ driver: nvidia, device_ids: ["7"] }]

volumes:
  cache:
