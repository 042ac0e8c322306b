#!/usr/bin/env bash
# Runs a command as an ordinary user, whose `docker compose` is the real client with Podman behind
# it and the images built. It installs Podman from Debian. All else stays in namespaces of its own
# and in memory, and ends with the command.
# Usage, as root on Debian with micromamba: tests/setup/podman.sh COMMAND...
set -euo pipefail
cd "$(dirname "$0")/../.."

in_memory() {
    for folder; do mount --mkdir --types tmpfs none "$folder"; done
}

prepare() {
    in_memory "$work" /{var/lib,run}/containers # Podman also writes outside its store
    micromamba create --quiet --yes --prefix "$work/client" --channel conda-forge \
        docker-cli=29.3.1 docker-compose=5.5.1
    mkdir -p "$work/home/.docker/cli-plugins"
    ln -s "$work/client/bin/docker-compose" "$work/home/.docker/cli-plugins"
    chown -R "$user:$user" "$work/home"
    cat > "$CONTAINERS_STORAGE_CONF" << END
[storage]
driver = "overlay"
graphroot = "$work/store"
runroot = "$work/run"
END
    # Without cgroups of their own, the containers keep the limits of this shell.
    cat > "$CONTAINERS_CONF" << END
[containers]
cgroups = "disabled"
[engine]
runtime = "crun"
cgroup_manager = "cgroupfs"
events_logger = "file"
[network]
network_backend = "netavark"
network_config_dir = "$work/networks"
END
    TMPDIR=$work tests/setup/image.sh docker.io/library/attention-extractor-check-{victim,extractor}
}

# Podman leaves health checks to systemd, which does not run here.
check_health() {
    while sleep 2; do
        podman ps --quiet --filter health=starting | xargs -rn1 podman healthcheck run || true
    done &> /dev/null
}

serve_and_run() {
    in_memory /run /dev/shm
    ip link set lo up
    if mountpoint --quiet /sys/fs/cgroup/unified; then # crun refuses both layouts at once
        umount /sys/fs/cgroup/unified
    fi
    podman system service --time 0 "unix://$work/socket" &> "$work/podman.log" &
    until [[ -S $work/socket ]]; do
        kill -0 $! || { cat "$work/podman.log"; exit 1; }
        sleep 0.2
    done
    chown "$user" "$work/socket"
    check_health &
    mount --mkdir --bind --read-only . "$work/checkout" # its parents may be closed to that user
    cd "$work/checkout"
    setpriv --reuid "$user" --regid "$user" --clear-groups env --ignore-environment \
        HOME="$work/home" TMPDIR="$work/home" PATH="$work/client/bin:/usr/bin" \
        DOCKER_HOST="unix://$work/socket" "$@"
}

# The downloads need this machine's network. Podman gets one of its own.
prepare_and_run() {
    prepare
    unshare --net bash -euc 'serve_and_run "$@"' podman "$@"
}

packages=(podman buildah crun netavark aardvark-dns iptables iproute2 debootstrap curl)
if ! dpkg --status "${packages[@]}" &> /dev/null; then
    apt-get update -qq
    apt-get install -y -qq --no-install-recommends "${packages[@]}" > /dev/null
fi

work=$(mktemp -d)
trap 'rmdir "$work"' EXIT
export work user=4321
export CONTAINERS_CONF=$work/containers.conf CONTAINERS_STORAGE_CONF=$work/storage.conf
export -f in_memory prepare check_health serve_and_run prepare_and_run
unshare --mount --pid --fork --kill-child --mount-proc bash -euc 'prepare_and_run "$@"' podman "$@"
