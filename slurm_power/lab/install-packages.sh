#!/bin/sh
# Installs the Debian packages that the lab lacks, after naming them. With --tests, those of the tests too.
set -eu
PATH="$PATH:/usr/sbin:/sbin"
missing=""
servers=""

has() { command -v "$1" >/dev/null 2>&1; }
need() { missing="$missing $*"; }
compiles() { echo "#include <$1>" | ${CC:-cc} ${CFLAGS:-} -E - >/dev/null 2>&1; }
from_debian() { dpkg-query -S "$(command -v "$1")" >/dev/null 2>&1; }

has sbatch || need slurm-client
has slurmctld || need slurmctld
has slurmd || need slurmd
compiles slurm/spank.h || need libslurm-dev
# Debian's Slurm must not land on top of one that the site has built.
if [ -n "$missing" ] && has sbatch && ! from_debian sbatch; then
    echo "This machine has its own Slurm, so nothing was installed. The lab also needs that Slurm's" >&2
    echo "equivalent of:$missing. Put its daemons on PATH and its headers in CFLAGS." >&2
    exit 1
fi
has munged || need munge
compiles stdio.h || need gcc libc6-dev
"${PYTHON:-python3}" -c 'import ensurepip' 2>/dev/null || need python3-venv
if [ "${1:-}" = --tests ]; then
    for lua in lua5.1 lua5.2 lua5.3 lua5.4; do has $lua || need $lua; done
    has chromium || has chromium-headless-shell || need chromium-headless-shell
    has fence_dummy || need fence-agents
    has ipmitool || need ipmitool
    has git || need git
    has man || need man-db
    has openssl || need openssl
    for server in snmpd prometheus prometheus-alertmanager; do
        # A service of that name is the site's own, and Debian's package would take it over.
        if ! has $server && ! systemctl cat $server.service >/dev/null 2>&1 && [ ! -e /etc/init.d/$server ]; then
            need $server
            servers="$servers $server"
        fi
    done
fi
[ -n "$missing" ] || exit 0

sudo=""
[ "$(id -u)" = 0 ] || sudo=sudo
if ! has apt-get || { [ -n "$sudo" ] && ! has sudo; }; then
    echo "The lab needs Slurm 22.05 or later with its headers, MUNGE and a C compiler, and they cannot be" >&2
    echo "installed from here. Have an admin install these, by Debian's names:$missing" >&2
    exit 1
fi
echo "About to install these system packages with apt-get:$missing"
echo "The lab runs its own copies of their daemons, and does not read or change /etc/slurm."
if [ -t 0 ] && [ -z "${CI:-}" ]; then
    printf 'Go ahead? [Y/n] '
    read -r answer
    case "$answer" in "" | [Yy]*) ;; *) echo "Nothing was installed." >&2 && exit 1 ;; esac
fi
# Debian starts a server as it installs it, Prometheus on every interface. The tests start their own, on loopback.
policy=/usr/sbin/policy-rc.d
own_policy=""
switch_servers_off() {
    for server in $servers; do
        [ -e "/etc/init.d/$server" ] || continue
        $sudo update-rc.d "$server" disable || echo "Could not disable $server; disable it before a reboot." >&2
        [ -n "$own_policy" ] || $sudo invoke-rc.d --quiet "$server" stop || echo "Could not stop $server." >&2
    done
    [ -z "$own_policy" ] || $sudo rm -f "$policy"
}
trap switch_servers_off EXIT
trap 'exit 130' HUP INT TERM
if [ -n "$servers" ] && [ ! -e "$policy" ] && [ ! -L "$policy" ]; then
    own_policy=yes
    printf '#!/bin/sh\ncase "$*" in *snmpd* | *prometheus*) exit 101 ;; esac\n' | $sudo tee "$policy" >/dev/null
    $sudo chmod 755 "$policy"
fi
# shellcheck disable=SC2086
if ! { $sudo apt-get update -qq &&
    $sudo env DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends $missing >/dev/null; }; then
    echo "apt-get failed. Install these packages, then try again:$missing" >&2
    exit 1
fi
