# One site of a study. It publishes no port. See docs/engineer.md.
name: dmc-serve

x-writable: &writable {type: bind, bind: {create_host_path: false}}
x-read-only: &read-only {<<: *writable, read_only: true}

services:
  site:
    image: dmc-dask
    pull_policy: never # It is built here, and a registry's image of that name would be a stranger's.
    build: {context: ../.., dockerfile: deploy/Dockerfile}
    user: ${DMC_USER:-1000:1000} # who must own ./home
    init: true
    read_only: true
    tmpfs: [/tmp]
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]
    restart: unless-stopped
    env_file: store.env
    command: >
      dmc serve /study.toml --site ${SITE:?} --data /data/site.${SUFFIX:-csv} --home /work/site
      --mailbox ${MAILBOX:?} ${OPTIONS:-}
    volumes:
      - {<<: *read-only, source: ./study.toml, target: /study.toml}
      - {<<: *read-only, source: "${DATA:?}", target: "/data/site.${SUFFIX:-csv}"}
      - {<<: *writable, source: ./home, target: /work}
