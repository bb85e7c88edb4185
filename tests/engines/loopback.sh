#!/bin/bash
# Run a command with loopback as its only network. Whatever it starts ends with it.
# Left alone, Ray asks cloud metadata addresses at start-up, and Ray, vLLM and torch listen on every interface.
set -euo pipefail
home=$(mktemp -d)
trap 'rm -rf "$home"' EXIT
echo '{}' > "$home/ray_bootstrap_config.yaml" # with this file, Ray does not ask which cloud it is on
printf '127.0.0.1 localhost %s\n::ffff:127.0.0.1 localhost4\n::1 localhost6\n' "$(hostname)" > "$home/hosts"
echo 'nameserver 127.0.0.1' > "$home/resolv.conf"

export HOME=$home RAY_TMPDIR=$home HF_HUB_OFFLINE=1 HF_HUB_DISABLE_TELEMETRY=1 DO_NOT_TRACK=1
export VLLM_HOST_IP=127.0.0.1 VLLM_LOOPBACK_IP=127.0.0.1 GLOO_SOCKET_IFNAME=lo NCCL_SOCKET_IFNAME=lo
export RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER=0 # Ray then takes 127.0.0.1 as the node's address

as_root=()
[ "$(id -u)" = 0 ] || as_root=(--map-root-user)
PATH=$PATH:/usr/sbin:/sbin unshare "${as_root[@]}" --net --pid --fork --mount-proc --kill-child bash -ec '
  ip link set lo up
  mount --bind "$HOME/hosts" /etc/hosts
  mount --bind "$HOME/resolv.conf" /etc/resolv.conf
  "$@"
  exit # this shell stays as process 1, which reaps orphans' loopback "$@"
