#!/usr/bin/env bash
# Runs a command with a single-node Slurm. Call this script through `unshare`, in namespaces that have only a
# loopback network, so that the ports are private and the daemons exit with the command.
set -euo pipefail
ip link set lo up
ip address add 127.0.0.2/8 dev lo  # getaddrinfo finds no IPv4 on a machine that has only 127.0.0.1
hostname localhost
cluster_directory=$(mktemp -d /tmp/slurm.XXXXXX)  # the path of a Unix socket has at most 107 bytes
trap 'rm -rf "$cluster_directory"' EXIT
mkdir -p "$cluster_directory/state" "$cluster_directory/spool"
export SLURM_CONF=$cluster_directory/slurm.conf
cat > "$SLURM_CONF" <<CONF
ClusterName=test
SlurmctldHost=localhost(127.0.0.1)
SlurmUser=root
AuthInfo=socket=$cluster_directory/munge.socket,cred_expire=5
StateSaveLocation=$cluster_directory/state
SlurmdSpoolDir=$cluster_directory/spool
SlurmctldPidFile=$cluster_directory/slurmctld.pid
SlurmdPidFile=$cluster_directory/slurmd.pid
SlurmctldLogFile=$cluster_directory/slurmctld.log
SlurmdLogFile=$cluster_directory/slurmd.log
ProctrackType=proctrack/linuxproc
MpiDefault=none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SlurmdParameters=config_overrides
SchedulerParameters=sched_interval=1,batch_sched_delay=0
KillWait=2
NodeName=localhost NodeAddr=127.0.0.1 CPUs=2
PartitionName=main Nodes=localhost Default=YES State=UP
CONF
(umask 077 && head -c 128 /dev/urandom > "$cluster_directory/munge.key")
munged --force --socket "$cluster_directory/munge.socket" --key-file "$cluster_directory/munge.key" --pid-file "$cluster_directory/munged.pid" \
  --log-file "$cluster_directory/munged.log" --seed-file "$cluster_directory/munged.seed"
slurmctld
slurmd
for _ in $(seq 300); do sinfo --noheader --format %t | grep -qx idle && break || sleep 0.1; done
"$@"
