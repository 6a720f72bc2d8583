# A scheduler, two compute workers and three sites. See docs/deployment.md.
name: dmc

x-service: &service
  image: dmc-dask
  pull_policy: never # It is built here, and a registry's image of that name would be a stranger's.
  user: ${DMC_USER:-1000:1000} # who must own the keys
  init: true
  read_only: true
  tmpfs: [/tmp]
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  restart: unless-stopped
  environment:
    DASK_DISTRIBUTED__COMM__REQUIRE_ENCRYPTION: "True"

x-writable: &writable {type: bind, bind: {create_host_path: false}}
x-read-only: &read-only {<<: *writable, read_only: true}

services:
  scheduler:
    <<: *service
    # Only here, since several builds of one tag would race.
    build: {context: .., dockerfile: deploy/Dockerfile}
    command: >
      dask scheduler --protocol tls --host scheduler --port 8786
      --dashboard-address 127.0.0.1:8787
      --tls-ca-file /tls/ca.pem --tls-cert /tls/cert.pem --tls-key /tls/key.pem
    volumes:
      - {<<: *read-only, source: ./certs/scheduler, target: /tls}
      - scheduler:/work

  compute:
    <<: *service
    depends_on: [scheduler]
    scale: 2
    command: >
      dask worker tls://scheduler:8786 --protocol tls --dashboard-address 127.0.0.1:0
      --tls-ca-file /tls/ca.pem --tls-cert /tls/cert.pem --tls-key /tls/key.pem
    volumes:
      - {<<: *read-only, source: ./certs/compute, target: /tls}
      - compute:/work

  north:
    <<: *service
    depends_on: [scheduler]
    command: >
      dmc worker tls://scheduler:8786 --site north --data /data/north.csv --home /work/north
      --tls-ca-file /tls/ca.pem --tls-cert /tls/cert.pem --tls-key /tls/key.pem
    volumes:
      - {<<: *read-only, source: ./certs/north, target: /tls}
      - {<<: *read-only, source: ./data/north.csv, target: /data/north.csv}
      - north:/work

  south:
    <<: *service
    depends_on: [scheduler]
    command: >
      dmc worker tls://scheduler:8786 --site south --data /data/south.csv --home /work/south
      --tls-ca-file /tls/ca.pem --tls-cert /tls/cert.pem --tls-key /tls/key.pem
    volumes:
      - {<<: *read-only, source: ./certs/south, target: /tls}
      - {<<: *read-only, source: ./data/south.csv, target: /data/south.csv}
      - south:/work

  east:
    <<: *service
    depends_on: [scheduler]
    command: >
      dmc worker tls://scheduler:8786 --site east --data /data/east.csv --home /work/east
      --tls-ca-file /tls/ca.pem --tls-cert /tls/cert.pem --tls-key /tls/key.pem
    volumes:
      - {<<: *read-only, source: ./certs/east, target: /tls}
      - {<<: *read-only, source: ./data/east.csv, target: /data/east.csv}
      - east:/work

  # docker compose run --rm coordinator [-k K -o /runs/NAME ...]
  coordinator:
    <<: *service
    profiles: [run]
    restart: "no"
    entrypoint: >
      dmc fit --scheduler tls://scheduler:8786 --site north,south,east
      --tls-ca-file /tls/ca.pem --tls-cert /tls/cert.pem --tls-key /tls/key.pem
    command: -k auto -o /runs/first
    volumes:
      - {<<: *read-only, source: ./certs/coordinator, target: /tls}
      - {<<: *writable, source: ./runs, target: /runs}
      - coordinator:/work

volumes:
  scheduler:
  compute:
  coordinator:
  north:
  south:
  east:
