# The demo, as a deployment: `docker compose up`. The results appear in ./results.
# docs/deployment.md shows how to use your own data, and a client on another host.

x-party: &party
  image: fedsieve
  pull_policy: never
  init: true
  read_only: true
  tmpfs: [/tmp]
  cap_drop: [ALL]
  environment:
    OMP_NUM_THREADS: "1"  # the parties share this machine's cores
    no_grpc_proxy: server  # Docker passes an office's proxy on, which cannot reach this network

x-client: &client
  <<: *party
  entrypoint: >-
    fedsieve client --server server:9440 --certs /party --config /party/settings.toml
    --give-up-after 300
  depends_on:
    server: {condition: service_started}
  healthcheck:  # it has a connection to port 9440, which is 24E0 in hexadecimal
    test: grep -qsE ':24E0 01 ' /proc/net/tcp /proc/net/tcp6
    interval: 5s
    start_period: 120s

services:
  # Makes the certificates, and gives each party a volume with its own key and data alone.
  provision:
    build: .
    image: fedsieve
    init: true
    user: root
    network_mode: none
    entrypoint: [sh, -ec]
    command:
      - |
        fedsieve provision --out /parties --host server --clients 7 ${FEDSIEVE_PROVISION:-}
        chown -R 1000:1000 /parties
        chown 1000:1000 /results
        touch /tmp/ready
        # Stay until the run ends: --abort-on-container-exit would take an earlier exit for its end.
        until [ -e /results/summary.json ]; do sleep 1; done
        sleep 5
    healthcheck:
      test: test -e /tmp/ready
      interval: 2s
      start_period: 600s
    volumes:
      - ${FEDSIEVE_INPUT:-./examples}:/input:ro
      - ${FEDSIEVE_RESULTS:-./results}:/results
      - authority:/parties/authority
      - server:/parties/server
      - client-1:/parties/client-1
      - client-2:/parties/client-2
      - client-3:/parties/client-3
      - client-4:/parties/client-4
      - client-5:/parties/client-5
      - client-6:/parties/client-6
      - client-7:/parties/client-7

  server:
    <<: *party
    command: >-
      server --listen 0.0.0.0:9440 --certs /party --config /party/settings.toml
      --out /results --resume
    volumes: ["server:/party:ro", "${FEDSIEVE_RESULTS:-./results}:/results"]
    depends_on:
      provision: {condition: service_healthy}
    healthcheck:  # it listens on port 9440
      test: grep -qsE ':24E0 0+:0000 0A ' /proc/net/tcp /proc/net/tcp6
      interval: 5s
      start_period: 120s

  client-1:
    <<: *client
    volumes: ["client-1:/party"]

  client-2:
    <<: *client
    volumes: ["client-2:/party"]

  client-3:
    <<: *client
    volumes: ["client-3:/party"]

  client-4:
    <<: *client
    volumes: ["client-4:/party"]

  client-5:
    <<: *client
    volumes: ["client-5:/party"]

  client-6:
    <<: *client
    volumes: ["client-6:/party"]

  client-7:
    <<: *client
    volumes: ["client-7:/party"]

volumes:
  authority:
  server:
  client-1:
  client-2:
  client-3:
  client-4:
  client-5:
  client-6:
  client-7:
