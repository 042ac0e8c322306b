#!/usr/bin/env bash
# Follows docs/guides/docker.md in a copy of this checkout, and checks what the guide promises.
# Usage: tests/setup/docker.sh [--podman]
# It uses the Docker engine, and needs port 8000. With --podman, or if no engine answers, it runs
# under podman.sh.
set -euo pipefail
cd "$(dirname "$0")/../.."

if [[ ${1:-} == --podman ]] || ! docker info &> /dev/null; then
    [[ $EUID == 0 ]] || { echo "Without a Docker engine, this needs root." >&2; exit 2; }
    exec tests/setup/podman.sh tests/setup/docker.sh
fi

fail() { echo "FAILED: $*" >&2; exit 1; }
victim() { docker inspect --format '{{.Id}} {{.State.StartedAt}}' "$(docker compose ps -q victim)"; }
run() { docker compose run --rm extractor "$@" < /dev/null; }
verdict() { # on the copy in runs/docker, against a true model
    run extractor compare --json "$1" docker/model.json |
        awk -F'"' '$2 == "error" && $4 != "" { print ($4 + 0 < 0.01 ? "same" : "other") }'
}

mapfile -t lines < <(sed -n '/^```sh$/,/^```$/{/^```/!p}' docs/guides/docker.md)
mapfile -t sources < <(sed -n 's/^!//p' .dockerignore)
copy=$(mktemp -d)
cp -R Dockerfile docker-compose.yml .dockerignore "${sources[@]}" "$copy"
cd "$copy"
[[ $EUID != 0 ]] || chown -R 4321:4321 .
# A project of its own leaves the user's containers and model alone.
export COMPOSE_PROJECT_NAME=attention-extractor-check no_proxy=127.0.0.1
unset PRECISION
trap 'docker compose --profile attack down --volumes --rmi local; rm -rf "$copy"' EXIT

for line in "${lines[@]}"; do
    echo "\$ $line"
    bash -ec "$line" < /dev/null || fail "$line"
    case $line in
        *"compose up"*) started=$(victim) ;;
        *"compose down"*) ;;
        *) [[ $(victim) == "$started" ]] || fail "that line replaced the victim" ;;
    esac
done
[[ $(verdict truth.json) == same ]] || fail "the copy is not of the model that was served"
[[ -s runs/docker/report.html && -s runs/demo/report.html ]] || fail "a report is missing"
others=$(find runs ! -user "$(stat -c %u .)" ! -name truth.json) # this shell wrote that one
[[ -z $others ]] || fail "the checkout's owner does not own $others"

echo "After down --volumes, the model is a new one, and the old copy does not match it."
docker compose up --wait
docker compose exec -T victim cat /model/truth.json > runs/second.json < /dev/null
[[ $(verdict second.json) == other ]] || fail "the model outlived its volume"

echo "Another precision keeps the model, and holds for an attack from a shell without it."
PRECISION=float32 docker compose up --wait
run
[[ $(verdict second.json) == same ]] || fail "the model changed with the precision"
[[ $(curl -fsS http://127.0.0.1:8000/v1/info) == *'"float32"'* ]] || fail "the precision changed"

echo "The victim is not root, is published on loopback only, and hides its model."
[[ $(docker compose exec -T victim id -un < /dev/null) == victim ]] || fail "it runs as another user"
[[ $(docker compose port victim 8000) == 127.0.0.1:8000 ]] || fail "it is published more widely"
run test ! -e /model/truth.json || fail "the extractor can see the true weights"

echo "The guide holds in a checkout of user $(stat -c %u .)."
