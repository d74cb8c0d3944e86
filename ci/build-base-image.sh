#!/bin/sh
# Builds a base image from Debian's packages, for hosts that reach no container registry.
# `gpu-matrix run` prefers it to the official Python image whenever it is there.
#
#   [BASE_PYTHON=3.13] ci/build-base-image.sh [DEBIAN_MIRROR]
set -eu

python=${BASE_PYTHON:-3.11}
tag=gpu-matrix-base:local-py$python
release=bookworm
packages=python3,python3-venv,ca-certificates
path=/usr/local/bin:/usr/local/sbin:/usr/sbin:/usr/bin:/sbin:/bin
# Either command reaches Podman's socket through DOCKER_HOST.
engine=docker
if ! command -v docker >/dev/null && command -v podman >/dev/null; then
    engine=podman
    [ -z "${DOCKER_HOST:-}" ] || export CONTAINER_HOST="$DOCKER_HOST"
fi
tools="mmdebstrap $engine"
case $python in
3.11) tag=gpu-matrix-base:local ;;
3.13) release=trixie ;;
*) # No release of Debian has this Python, so it comes from conda-forge.
    packages=ca-certificates
    tools="$tools micromamba"
    ;;
esac

for tool in $tools; do
    if ! command -v "$tool" >/dev/null; then
        echo "A base image with Python $python needs $tool, which is not installed." >&2
        exit 1
    fi
done

# Through a file, so that a failed bootstrap is never imported.
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
trap 'exit 130' INT TERM

mmdebstrap --variant=minbase --include=$packages $release - "$@" >"$scratch/root.tar"
if [ $packages = ca-certificates ]; then
    # In a folder that Debian lacks, since Docker refuses an archive that has a path twice.
    micromamba create --quiet --yes --always-copy --override-channels --channel conda-forge \
        --prefix "$scratch/opt/python" --relocate-prefix /opt/python "python=$python"
    tar --append --file "$scratch/root.tar" --directory "$scratch" --owner=0 --group=0 \
        --mode=a+rX ./opt/python
    path=/opt/python/bin:$path
fi
$engine import --change "ENV PATH=$path" "$scratch/root.tar" "$tag"
