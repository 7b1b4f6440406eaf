# Built by cluster.sh, from the top of the checkout. One image serves every host.
ARG BASE=debian:13

FROM ${BASE} AS slurm
RUN printf '#!/bin/sh\nexit 101\n' > /usr/sbin/policy-rc.d && chmod +x /usr/sbin/policy-rc.d \
    && apt-get update -qq \
    && DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends \
        slurmctld slurmd slurmdbd slurm-client libslurm-dev munge mariadb-server \
        gcc libc6-dev python3-venv procps lua5.1 lua5.2 lua5.3 lua5.4 \
        $(apt-cache search --names-only '^sackd$' | cut -d' ' -f1) > /dev/null \
    && rm -rf /var/lib/apt/lists/* /etc/munge/munge.key \
    && useradd --create-home --uid 2001 user1 && useradd --create-home --uid 2002 user2

FROM slurm
# pip needs no network here: cluster.sh has fetched the wheels.
ENV PIP_NO_INDEX=1 PIP_FIND_LINKS=/usr/src/slurm-power/docker/wheels SLURM_POWER_LAB=/lab
COPY docker/wheels /usr/src/slurm-power/docker/wheels
# The lab's own copy of the package emulates the hardware and runs the tests, whether or not the suite is installed.
RUN python3 -m venv /opt/lab && cat "$PIP_FIND_LINKS"/requirements-*.txt | xargs /opt/lab/bin/pip install --quiet
COPY . /usr/src/slurm-power
# The last step adds the controller's libraries, which would otherwise be installed at every start of the cluster.
RUN /opt/lab/bin/pip install --quiet --no-deps /usr/src/slurm-power \
    && venv=$(/usr/src/slurm-power/install.sh --package-only) && "$venv/bin/pip" install --quiet /usr/src/slurm-power
ENTRYPOINT ["/usr/src/slurm-power/docker/entrypoint.sh"]
