#!/usr/bin/env bash
# Builds the Dockerfile with Buildah, which needs no engine, and runs a victim and an attack in it.
# Usage, as root: tests/setup/image.sh [--offline]
# With --offline nothing is pulled: debootstrap makes a stand-in for the base image, with the
# wheels inside it. The container shares this machine's network, so the victim binds loopback.
set -euo pipefail
cd "$(dirname "$0")/../.."

work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
export BUILDAH_ISOLATION=chroot BUILDAH_FORMAT=docker
buildah() { command buildah --storage-driver vfs --root "$work/store" --runroot "$work/run" "$@"; }

make_stand_in() {
    local root=$work/root container
    debootstrap --variant=minbase --include=python3,python3-venv bookworm "$root" > "$work/log"
    chroot "$root" python3 -m venv /usr/local
    python3.11 -m pip download --quiet --constraint constraints.txt --dest "$root/wheels" \
        . setuptools
    container=$(buildah from scratch)
    buildah copy --quiet "$container" "$root" /
    buildah config --env PIP_NO_INDEX=1 --env PIP_FIND_LINKS=/wheels \
        --env PATH=/usr/local/bin:/usr/sbin:/usr/bin "$container"
    buildah commit --quiet --rm "$container" "docker.io/library/$(sed -n 's/^FROM //p' Dockerfile)"
}

pull=--pull
if [[ ${1:-} == --offline ]]; then
    make_stand_in
    pull=--pull-never
fi
buildah build --quiet "$pull" --tag attention-extractor .
buildah run "$(buildah from --pull-never attention-extractor)" -- bash -euc '
    test "$(id -un)" = victim
    victim-server new --dim 8 --heads 4 -o truth.json
    victim-server serve truth.json --precision float32 --port 0 > victim.log &
    victim=$!
    trap "kill $victim" EXIT
    until url=$(grep -om1 "http://[0-9.:]*" victim.log); do kill -0 $victim; sleep 0.2; done
    extractor attack "$url" --run run --heads 4
    extractor compare truth.json run/model.json
'
