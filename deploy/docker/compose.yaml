# Three workers under mutual TLS, and a job with a replica on each.
#
#   docker compose -f deploy/docker/compose.yaml run --rm job
#   docker compose -f deploy/docker/compose.yaml down --volumes

x-muster: &muster
  image: ${MUSTER_IMAGE:-muster}
  pull_policy: never

x-worker: &worker
  <<: *muster
  volumes:
    - ./cluster.yaml:/etc/muster/cluster.yaml:ro
    - tls:/etc/muster/tls:ro
    - sockets:/run/muster
  depends_on:
    certs: {condition: service_completed_successfully}

x-settings: &settings
  MUSTER_CLUSTER: /etc/muster/cluster.yaml
  MUSTER_TLS_DIR: /etc/muster/tls
  # With more, several jobs can run at once; see docs/jobs.md.
  MUSTER_DEVICES: ${MUSTER_DEVICES:-1}

services:
  # Makes one certificate for all, once, and throws the authority's key away.
  certs:
    <<: *muster
    build:
      context: ../..
      dockerfile: deploy/docker/Dockerfile
      args: [BASE_IMAGE, CUDA, PACKAGE]
    command:
      - sh
      - -c
      - test -e /etc/muster/tls/tls.key || (muster certs /certs && cp /certs/cluster/* /etc/muster/tls)
    tmpfs: ["/certs:uid=10001"]
    volumes: ["tls:/etc/muster/tls"]
    healthcheck: {disable: true}

  # MUSTER_ADDRESS tells the image's health check where the socket is.
  worker-0:
    <<: *worker
    command: musterd --task worker:0 --socket /run/muster/0.sock
    environment: {<<: *settings, MUSTER_ADDRESS: "unix:/run/muster/0.sock"}
  worker-1:
    <<: *worker
    command: musterd --task worker:1 --socket /run/muster/1.sock
    environment: {<<: *settings, MUSTER_ADDRESS: "unix:/run/muster/1.sock"}
  worker-2:
    <<: *worker
    command: musterd --task worker:2 --socket /run/muster/2.sock
    environment: {<<: *settings, MUSTER_ADDRESS: "unix:/run/muster/2.sock"}

  # Put your own image and program here. Through the sockets it shares memory
  # with the daemons, and needs no certificate.
  job:
    <<: *muster
    command:
      - sh
      - -c
      - seq 0 2 | xargs -P 0 -I {} env MUSTER_ADDRESS=unix:/run/muster/{}.sock muster-demo
    init: true
    volumes: ["sockets:/run/muster"]
    healthcheck: {disable: true}
    depends_on:
      worker-0: {condition: service_healthy}
      worker-1: {condition: service_healthy}
      worker-2: {condition: service_healthy}

volumes:
  sockets:
  tls:
