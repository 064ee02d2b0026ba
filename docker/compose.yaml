# COMPLETIOND_API_KEY=... docker compose -f docker/compose.yaml up gpu    (or: up cpu)
name: completiond

x-server: &server
  ports: ["8000:8000"]
  environment:
    COMPLETIOND_API_KEY: ${COMPLETIOND_API_KEY:?Set a key for clients to send}
    MODEL_NAME: ${MODEL_NAME:-}
    HF_TOKEN: ${HF_TOKEN:-}
  volumes: ["cache:/cache"]
  init: true
  restart: unless-stopped
  stop_grace_period: 40s

services:
  gpu:
    <<: *server
    profiles: [gpu]
    build: { context: .., dockerfile: docker/gpu.Dockerfile }
    ipc: host
    deploy:
      resources:
        reservations:
          devices: [{ driver: nvidia, count: all, capabilities: [gpu] }]
  cpu:
    <<: *server
    profiles: [cpu]
    build: { context: .., dockerfile: docker/cpu.Dockerfile, args: [PIP_EXTRA_INDEX_URL] }

volumes:
  cache:
