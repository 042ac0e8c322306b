#!/usr/bin/env bash
# Extracts a model from a real server, which is installed in an environment of its own.
# Usage: tests/real_servers/run.sh PROJECT_VENV [kserve|triton|mlserver|mlflow]
set -euo pipefail

project=$(cd "${1:?give the virtual environment that has the project and pytest}" && pwd)
server=${2:-kserve}
cd "$(dirname "$0")/../.."
pins=tests/real_servers/$server-constraints.txt
venv=$PWD/.venv-$server

if [[ ! -f $pins ]]; then
    echo "unknown server '$server': use kserve, triton, mlserver or mlflow" >&2
    exit 2
fi
if ! cmp -s "$pins" "$venv/.installed"; then
    "$project/bin/python" -m venv --clear "$venv"
    "$venv/bin/python" -m pip install --quiet --constraint "$pins" "${server/triton/nvidia-pytriton}"
    cp "$pins" "$venv/.installed"
fi
SERVER_PYTHON=$venv/bin/python \
    "$project/bin/python" -m pytest tests/real_servers/check_servers.py -k "$server" \
    -q -rP --show-capture=stdout
