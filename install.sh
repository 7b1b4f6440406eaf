#!/bin/sh
# Installs or upgrades slurm-power on this host, from this checkout. Run it as root.
#
#   ./install.sh [ROLE...] [--dry-run]    the arguments go to `slurm-power install`
#   ./install.sh --package-only           only the Python environment; prints its folder
#   ./install.sh --uninstall [--purge]    `slurm-power uninstall`, then the Python environments
#
# Each build gets an environment of its own under PREFIX, so a hook that runs during an upgrade sees the whole old
# release or the whole new one. EXTRAS=pyslurm adds an extra, and PYTHON names the Python to use.
set -eu
umask 022
PREFIX=${PREFIX:-/opt/slurm-power}
source=$(dirname "$(readlink -f "$0")")

fail() { echo "install.sh: $*" >&2 && exit 1; }
# shellcheck source=packaging/retire.sh
. "$source/packaging/retire.sh"
case $PREFIX in *[!A-Za-z0-9_/.+@~-]*) fail "Slurm's config files cannot name $PREFIX; set PREFIX to a plainer path" ;; esac
is_dry=""
case " $* " in *" --dry-run "* | *" --help "* | *" --root"* | *" --make-bundle"*) is_dry=yes ;; esac
previous=$(readlink "$PREFIX/current" || true)

# An image may be for any role, and gets its libraries from this environment.
add_libraries_for_images() {
    case " $* " in *" --root"* | *" --make-bundle"*) "$venv/bin/pip" install --quiet "$source" ;; esac
}

if [ "${1:-}" = --uninstall ]; then
    shift
    # An install that failed half way has left no link.
    for made in "$PREFIX"/*/made-by-install.sh; do [ -n "$previous" ] || [ ! -e "$made" ] || previous=${made%/*}; done
    [ -n "$previous" ] || fail "$PREFIX holds no slurm-power; set PREFIX to where it was installed"
    [ ! -e "$previous/build-id" ] || fail "a package has taken over; remove the package slurm-power-node"
    "$previous/bin/slurm-power" uninstall "$@"
    [ -z "$is_dry" ] || exit 0
    if may_be_shared "$PREFIX"; then
        echo "install.sh: keeping $PREFIX, which other hosts may share; delete it once none uses it" >&2
        exit 0
    fi
    for old in $(made_by_install_sh "$PREFIX"); do rm -rf "$old"; done
    rm -f "$PREFIX/current" && rmdir --ignore-fail-on-non-empty "$PREFIX"
    exit
fi

PYTHON=$(sh "$source/packaging/find-python.sh")
build=$(cd "$source" && {
    echo "${EXTRAS:-}" && "$PYTHON" -V
    find pyproject.toml slurm_power prolog epilog spank etc -type f ! -name '*.pyc' -exec sha256sum {} + | LC_ALL=C sort
} | sha256sum | cut -c1-12)
venv=$PREFIX/$build
[ ! -L "$venv" ] || [ -n "$is_dry" ] || rm "$venv" # This build had been retired.
if [ -L "$venv" ] || [ ! -e "$venv/made-by-install.sh" ]; then
    if [ -n "$is_dry" ]; then # It must leave this host as it was.
        venv=$(mktemp -d)
        trap 'rm -rf "$venv"' EXIT
    fi
    mkdir -p "$venv" 2>/dev/null || fail "cannot write in $PREFIX; run this as root"
    echo "Installing the Python package into $venv" >&2
    "$PYTHON" -I -m venv --clear "$venv"
    # Only what a compute node needs. On a controller or a login host, `slurm-power install` adds the other libraries.
    {
        "$venv/bin/pip" install --quiet --no-deps "$source" &&
            "$venv/bin/python" -I -m slurm_power.libraries "${EXTRAS:-}" >"$venv/requirements.txt" &&
            "$venv/bin/pip" install --quiet --no-warn-conflicts --requirement "$venv/requirements.txt"
    } >&2 && add_libraries_for_images "$@" >&2 || { rm -rf "$venv" && fail "pip failed; see above"; }
    touch "$venv/made-by-install.sh"
fi
if [ "${1:-}" = --package-only ]; then
    echo "$venv"
    exit
fi

"$venv/bin/slurm-power" install "$@"
[ -z "$is_dry" ] || exit 0
[ "$previous" = "$venv" ] || ln -sfn "$venv" "$PREFIX/current"
# shellcheck disable=SC2046
retire "$PREFIX/current" $(made_by_install_sh "$PREFIX")
