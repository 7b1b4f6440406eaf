#!/bin/sh
# Boots one host: first the site's own Slurm, then, unless SUITE=no, slurm-power as an admin would install it.
# There is no systemd here; the lab's service manager starts the daemons in its place.
set -eu
source=/usr/src/slurm-power
site=$source/docker/site
host=$(hostname)
lab() { /opt/lab/bin/slurm-power lab "$@"; }
retry() { for _ in $(seq 900); do "$@" >/dev/null 2>&1 && return; sleep 0.2; done; echo "gave up waiting for: $*" && tail /var/log/*.log && exit 1; }
rm -rf /run/ready /run/slurm-power /run/munge/* "/lab/run/keeper-$host.sock"

start_munged() {
    [ -e /lab/munge.key ] || (umask 077 && head -c 128 /dev/urandom >/lab/munge.key)
    install -o munge -g munge -m 400 /lab/munge.key /etc/munge/munge.key
    install -d -o munge -g munge /run/munge
    setpriv --reuid munge --regid munge --init-groups munged
}

# Debian's Slurm depends on MUNGE's packages, so only their files can go.
use_auth_slurm() {
    rm -f /usr/sbin/munged /usr/lib/*/libmunge.so*
    [ -e /lab/slurm.key ] || (umask 077 && head -c 1024 /dev/urandom >/lab/slurm.key)
    install -o slurm -m 600 /lab/slurm.key /etc/slurm/
    case $host in
    controller)
        printf '%s\n' AuthType=auth/slurm CredType=cred/slurm >>/etc/slurm/slurm.conf
        echo AuthType=auth/slurm >>/etc/slurm/slurmdbd.conf
        install -d -o slurm /run/slurmctld /run/slurmdbd
        ;;
    login) rm /etc/slurm/slurm.conf /etc/slurm/plugstack.conf && install -d -o slurm /run/slurm ;;
    esac
}

# A real node's name outlives it. Docker forgets a dead container's, and Slurm 24.11 then retries the name for a minute.
keep_names() {
    mkdir -p /lab/names
    # slurmd 24.11 looks up the address that it listens on, and would wait 10 s for an answer.
    any="0.0.0.0 any # kept"
    own=$(grep -v '# kept$' /etc/hosts)
    while :; do
        address=$(hostname -I)
        if [ -n "$address" ] && [ "$address" != "${told:-}" ]; then
            echo "${address%% *} $host # kept" >"/lab/names/.$host" && mv "/lab/names/.$host" "/lab/names/$host"
            told=$address
        fi
        names=$(cat /lab/names/*)
        [ "$names" = "${known:-}" ] || printf '%s\n' "$names" "$any" "$own" >/etc/hosts
        known=$names
        sleep 2
    done
}

start_service_manager() {
    /opt/lab/bin/python -m slurm_power.lab.service_manager /lab "$host" &
    retry test -S "$1"
}

# The lines that `slurm-power install` asks for. They do no harm while our files are not there yet.
add_our_lines() {
    [ "$SUITE" = yes ] || return 0
    echo '/usr/local/lib/slurm-power/prolog || true' >>/etc/slurm/prolog.sh
    printf '%s\n' Epilog=/etc/slurm/power-epilog.sh PrologFlags=Alloc JobFileAppend=1 >>/etc/slurm/slurm.conf
    echo 'optional /usr/local/lib/slurm-power/gpupower.so run_dir=/run/slurm-power' >>/etc/slurm/plugstack.conf
    echo 'pcall(dofile, "/usr/local/lib/slurm-power/filter.lua")' >>/etc/slurm/job_submit.lua
}

first_boot() {
    cp "$site/slurm.conf" "$site/job_submit.lua" "$site/prolog.sh" /etc/slurm/
    : >/etc/slurm/plugstack.conf
    add_our_lines
    case $host in
    controller)
        /opt/lab/bin/python -m slurm_power.lab.service_manager /lab hardware
        cp "$site/gres.conf" /etc/slurm/
        install -o slurm -m 600 "$site/slurmdbd.conf" /etc/slurm/
        slurmd -V | grep -q ' 22\.' || echo CgroupPlugin=disabled >/etc/slurm/cgroup.conf
        [ "$SUITE" != yes ] || cp "$site/slurm-power.toml" /etc/slurm/
        ;;
    login) rm /etc/slurm/job_submit.lua /etc/slurm/prolog.sh ;;
    *)
        rm /etc/slurm/slurm.conf /etc/slurm/plugstack.conf /etc/slurm/job_submit.lua
        # The driver's files, where a real node has them.
        mkdir -p /var/lib/gpus && ln -s "/lab/nodes/$host/dev" /var/lib/gpus/dev
        echo "/lab/nodes/$host" >/etc/ld.so.conf.d/emulated-nvml.conf && ldconfig
        ;;
    esac
    [ "$AUTH" = munge ] || use_auth_slurm
    touch /etc/booted-before
}

start_accounting() {
    install -d -o mysql /run/mysqld
    mariadbd --user=mysql --bind-address=127.0.0.1 --innodb-flush-log-at-trx-commit=2 2>/var/log/mariadb.log &
    retry mariadb -e 'SELECT 1'
    # slurmdbd can create its database, but with MariaDB 11.8's client library it then dies on its first query.
    mariadb -e 'CREATE DATABASE IF NOT EXISTS slurm_acct_db'
    mariadb -e "CREATE USER IF NOT EXISTS slurm@localhost IDENTIFIED BY 'slurm'; GRANT ALL ON slurm_acct_db.* TO slurm@localhost"
    slurmdbd -D 2>/var/log/slurmdbd.log &
    retry sh -c 'grep -q "slurmdbd version .* started" /var/log/slurmdbd.log'
    sacctmgr -n list account research | grep -q research && return
    sacctmgr -i add cluster docker >/dev/null || true
    sacctmgr -i add qos scavenge,urgent >/dev/null
    sacctmgr -i add account research >/dev/null
    sacctmgr -i add user user1 account=research qos=normal,scavenge,urgent defaultqos=normal >/dev/null
    sacctmgr -i add user user2 account=research qos=scavenge defaultqos=scavenge >/dev/null
}

keep_names &
if [ "$host" = controller ]; then
    retry getent hosts n1 n2 n3 n4
else
    retry test -e /lab/controller-is-up
fi
if [ -e /etc/booted-before ]; then is_reboot=yes; else is_reboot=no && first_boot; fi
[ "$AUTH" != munge ] || start_munged
case $host in
controller)
    rm -f /lab/run/keeper.sock
    start_accounting
    start_service_manager /lab/run/keeper.sock
    services="recorder dimmerd watchdog prioritizer"
    lab start slurmctld
    ;;
login)
    services=""
    [ "$AUTH" = munge ] || "$site/start-sackd.sh"
    ;;
*)
    rm -f /run/slurm/conf
    # An unprivileged container has no kernel log, so the emulated one can take its name.
    [ -e /dev/kmsg ] || ln -s "/lab/nodes/$host/kernel.log" /dev/kmsg
    start_service_manager "/lab/run/keeper-$host.sock"
    services="agent:$host"
    if [ $is_reboot = yes ]; then
        cat /proc/sys/kernel/random/uuid >"/lab/nodes/$host/boot_id"
        # As under systemd, the agent comes before slurmd.
        [ "$SUITE" != yes ] || lab start "agent:$host"
    fi
    lab start "slurmd:$host"
    retry test -e "$SLURM_CONF"
    ;;
esac
if [ "$SUITE" = yes ]; then
    "$source/install.sh"
    for service in $services; do lab start "$service"; done
fi
touch /run/ready /lab/controller-is-up
sleep infinity &
wait $!
