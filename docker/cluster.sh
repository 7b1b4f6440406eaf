#!/bin/sh
# The Docker cluster: cluster.sh build | up | demo | shell [HOST] | down | compose ARGUMENTS...
#
#   BASE=debian:12   the base image, and with it the Slurm release: debian:12, debian:13 (the default) or debian:forky
#   SUITE=no         bring up the site's Slurm alone, to install slurm-power by hand
#   AUTH=slurm       auth/slurm in place of MUNGE, and a configless login node; not on debian:12
#   PROJECT=name     several clusters side by side
set -eu
cd "$(dirname "$0")/.."
BASE=${BASE:-debian:13}
PROJECT=${PROJECT:-slurm-power}
IMAGE=slurm-power:$(printf %s "$BASE" | tr -c 'A-Za-z0-9' -)
export IMAGE
[ "${AUTH:-munge}" = munge ] || export LOGIN_CONF=/run/slurm/conf/slurm.conf

fail() { echo "cluster.sh: $*" >&2 && exit 1; }
docker info >/dev/null 2>&1 || fail "no Docker engine answers; start one, or see docs/reference/testing.md"

compose() {
    if docker compose version >/dev/null 2>&1; then set -- docker compose "$@"; else set -- docker-compose "$@"; fi
    command -v "$1" >/dev/null || fail "Docker Compose 2 or later is not installed; install it"
    COMPOSE_FILE=docker/compose.yaml COMPOSE_PROJECT_NAME=$PROJECT "$@"
}

base_image() {
    docker image inspect "$BASE" >/dev/null 2>&1 || docker pull -q "$BASE" && return
    case $BASE in debian:12) suite=bookworm ;; debian:13) suite=trixie ;; debian:forky) suite=forky ;; *) fail "cannot pull $BASE" ;; esac
    command -v mmdebstrap >/dev/null || fail "cannot pull $BASE; install mmdebstrap to make it without a registry"
    root=$(mktemp --suffix=.tar)
    # It reads none of this machine's apt settings. A mirror that lags needs these, since testing's lists soon expire.
    dates=$(apt-config dump Acquire::Check-Valid-Until Acquire::Check-Date)
    mmdebstrap --quiet --variant=apt ${dates:+"--aptopt=$dates"} "$suite" "$root" && docker import "$root" "$BASE"
    rm "$root"
}

# On this machine, since pip's settings here (an index, a proxy, certificates) do not reach into a build.
wheels() {
    python=$(docker run --rm --network=none "$IMAGE-slurm" python3 -c 'import sys; print(*sys.version_info[:2], sep=".")')
    stamp=docker/wheels/requirements-$python.txt
    wanted=$(sed -n '/^dependencies/,/^]/s/^ *"\(.*\)",/\1/p' pyproject.toml && printf '%s\n' pytest pytest-mock pytest-xdist hypothesis pyte hatchling)
    [ "$wanted" != "$(cat "$stamp" 2>/dev/null)" ] || return 0
    # shellcheck disable=SC2086
    "${PYTHON:-python3}" -m pip download --quiet --dest docker/wheels --only-binary=:all: --python-version "$python" $wanted
    echo "$wanted" >"$stamp"
}

build() {
    base_image
    mkdir -p docker/wheels
    echo "Building $IMAGE; the first time takes a few minutes."
    set -- docker build --quiet --network=host --build-arg "BASE=$BASE" --file docker/Dockerfile
    "$@" --target slurm --tag "$IMAGE-slurm" . >/dev/null
    wheels
    "$@" --tag "$IMAGE" . >/dev/null
}

tty_flag() { [ -t 0 ] || echo -T; }

case ${1:-} in
build) build ;;
up)
    build
    compose down --volumes >/dev/null 2>&1
    compose up --detach --wait || { compose logs --tail 20 && fail "the cluster did not start; its logs are above"; }
    # slurmctld takes a few seconds more to hear from the nodes.
    compose exec -T login timeout 60 sh -c 'until [ "$(sinfo -h -o %t)" = idle ]; do sleep 0.5; done' </dev/null ||
        fail "the nodes did not become idle; see sinfo in docker/cluster.sh shell"
    echo "The cluster is up. Next: docker/cluster.sh demo, or docker/cluster.sh shell"
    ;;
demo) compose exec $(tty_flag) login slurm-power demo --here ;;
shell) compose exec --workdir /lab/train "${2:-login}" bash ;;
down) compose down --volumes ;;
compose) shift && compose "$@" ;;
*) fail "say build, up, demo, shell [HOST], down, or compose ARGUMENTS" ;;
esac
