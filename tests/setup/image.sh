#!/usr/bin/env bash
# Builds the Dockerfile with Buildah, and pulls nothing: debootstrap makes a stand-in for the base
# image, with the wheels inside it. podman.sh calls this, with a store of its own.
# Usage, as root: tests/setup/image.sh TAG...
set -euo pipefail
cd "$(dirname "$0")/../.."

work=$(mktemp -d)
trap 'rm -rf --one-file-system "$work"' EXIT
export BUILDAH_ISOLATION=chroot BUILDAH_FORMAT=docker
root=$work/root

debootstrap --variant=minbase --include=python3,python3-venv bookworm "$root" > "$work/log" ||
    { tail "$work/log"; exit 1; }
chroot "$root" python3 -m venv /usr/local
python3.11 -m pip download --quiet --constraint constraints.txt --dest "$root/wheels" . setuptools
container=$(buildah from scratch)
buildah copy --quiet "$container" "$root" /
buildah config --env PIP_NO_INDEX=1 --env PIP_FIND_LINKS=/wheels \
    --env PATH=/usr/local/bin:/usr/sbin:/usr/bin "$container"
buildah commit --quiet --rm "$container" "docker.io/library/$(sed -n 's/^FROM //p' Dockerfile)"

buildah build --quiet --pull-never "${@/#/--tag=}" .
