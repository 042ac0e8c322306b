# docker compose up                    a victim with a secret random model, on 127.0.0.1:8000
# docker compose run --rm extractor    attacks it, and leaves the run in ./runs/docker

services:
  victim:
    build: .
    command: [victim-server, serve, --host, 0.0.0.0, --port, "8000", --precision, "${PRECISION:-digits:180}"]
    ports:
      - "127.0.0.1:8000:8000"
    read_only: true
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]

  extractor:
    build: .
    profiles: [attack] # keeps it out of `docker compose up`
    depends_on:
      victim:
        condition: service_healthy
    volumes:
      - ./runs:/runs
      - ./docker-compose.yml:/checkout-owner:ro
    working_dir: /runs
    environment:
      HOME: /tmp
    # Docker creates a missing ./runs as root. So start as root, hand the folder to whoever owns
    # this checkout, and become that user: the files that it leaves are then theirs.
    user: root
    entrypoint:
      - sh
      - -c
      - |
        uid=$$(stat -c %u /checkout-owner) gid=$$(stat -c %g /checkout-owner)
        if [ -O /runs ]; then chown "$$uid:$$gid" /runs; fi
        exec setpriv --reuid "$$uid" --regid "$$gid" --clear-groups "$$@"
      - entrypoint
    # --fresh, because a restarted victim has a new model. An earlier run is kept aside.
    command: [extractor, attack, "http://victim:8000", --allow-remote, --run, /runs/docker, --max-heads, "6", --fresh]
