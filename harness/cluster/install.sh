#!/usr/bin/env bash
# Installs the project into ~/commem-venv on a node of `ray up`: install.sh head|worker [PACKAGE...]
# Ray requires one Python patch release and one Ray version on all nodes. The head records its versions in
# ~/commem-versions, the cluster file copies that directory to each worker, and the worker installs the same.
set -euo pipefail
role=$1 project=~/commem-harness venv=~/commem-venv versions=~/commem-versions
shift
minor_version=$(cat "$project/.python-version") constraints=()
version=$minor_version
if [ "$role" = worker ]; then
    version=$(cat "$versions/python.txt") constraints=(--constraint "$versions/constraints.txt")
fi

get_version() { "$1" -c 'import platform; print(platform.python_version())' 2> /dev/null; }
has_version() { [[ $(get_version "$1"). == "$version".* ]]; }

if ! has_version "$venv/bin/python"; then
    # ~/.bashrc puts the environment on PATH, and it is about to be replaced.
    rm -rf "$venv"
    python=python$minor_version
    if ! has_version "$python"; then
        if ! command -v uv > /dev/null; then
            python3 -m venv ~/commem-uv
            ~/commem-uv/bin/pip install --quiet uv
            PATH=$PATH:~/commem-uv/bin
        fi
        uv python install --no-bin "$version"
        python=$(uv python find --system "$version")
    fi
    "$python" -m venv "$venv"
fi
"$venv/bin/pip" install --quiet "${constraints[@]}" --editable "${project}[cluster]" "$@"
grep -qs commem-venv ~/.bashrc || echo 'export PATH="$HOME/commem-venv/bin:$PATH" RAY_AUTH_MODE=token' >> ~/.bashrc

if [ "$role" = head ]; then
    mkdir -p "$versions"
    get_version "$venv/bin/python" > "$versions/python.txt"
    "$venv/bin/pip" list --format=freeze --exclude-editable > "$versions/constraints.txt"
fi
