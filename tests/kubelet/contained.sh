#!/usr/bin/env bash
# usage: contained.sh COMMAND...
#
# A kubelet changes kernel settings, cgroups, mounts and the network of whatever it runs in. This gives COMMAND
# private user, network, mount and pid namespaces, a cgroup subtree of its own, and a read-only /proc/sys and
# /sys. It needs root and cgroup v1. If any step fails, COMMAND does not run.
set -euo pipefail

NAMESPACES=(--net --mount --pid --ipc --uts --fork --kill-child --mount-proc --propagation private)

fail() {
  echo "contained.sh: $1" >&2
  exit 1
}

# On the host: create a child cgroup in each hierarchy, enter them all, and remove them afterwards.
run_on_host() {
  [[ $(stat -fc %T /sys/fs/cgroup) == tmpfs ]] || fail "needs cgroup v1"
  groups=()
  trap 'for group in "${groups[@]}"; do find "$group" -depth -type d -exec rmdir {} +; done' EXIT
  while IFS=: read -r _ controllers current_path; do
    hierarchy=${controllers#name=}
    group=/sys/fs/cgroup/${hierarchy:-unified}${current_path%/}/shardwright-$$
    mkdir "$group"
    groups+=("$group")
    if [[ $controllers == cpuset ]]; then # a new cpuset is empty and accepts no process
      for file in cpuset.cpus cpuset.mems; do cat "$group/../$file" >"$group/$file"; done
    fi
  done </proc/self/cgroup
  (
    for group in "${groups[@]}"; do echo "$BASHPID" >"$group/cgroup.procs"; done
    CONTAINED_GROUPS="${groups[*]}" exec unshare "${NAMESPACES[@]}" --cgroup "$0" --stage=mounts "$@"
  )
}

# Still the host's root, but in private namespaces. The user namespace cannot undo the mounts made here.
set_up_mounts() {
  (($$ == 1)) || fail "not in a pid namespace of its own"
  for directory in /run /opt /usr/libexec /var/cache /var/lib /var/log /var/tmp; do
    mount -t tmpfs -o mode=755 tmpfs "$directory"
  done
  mkdir /run/etc /run/etc-work /run/cgroup
  mount -t overlay -o lowerdir=/etc,upperdir=/run/etc,workdir=/run/etc-work overlay /etc
  for group in $CONTAINED_GROUPS; do
    hierarchy=$(cut -d/ -f5 <<<"$group")
    mkdir "/run/cgroup/$hierarchy"
    mount --bind "$group" "/run/cgroup/$hierarchy"
  done
  umount --recursive /sys
  mount -t sysfs -o ro sysfs /sys
  mount -t tmpfs -o mode=755 tmpfs /sys/fs/cgroup
  for mount_point in /run/cgroup/*; do
    mkdir "/sys/fs/cgroup/${mount_point##*/}"
    mount --move "$mount_point" "/sys/fs/cgroup/${mount_point##*/}"
  done

  # Pods run as several users, and only a process outside a user namespace can map more than one into it.
  mkfifo /run/unshared /run/mapped
  unshare --user bash -c 'echo >/run/unshared; read -r </run/mapped; exec unshare "$@"' - \
    "${NAMESPACES[@]}" "$0" --stage=inside "$@" &
  read -r </run/unshared
  for map in uid_map gid_map; do echo "0 0 65536" >"/proc/$!/$map"; done
  echo >/run/mapped
  wait $!
}

run_isolated() {
  (($$ == 1)) || fail "not in a pid namespace of its own"
  mount --bind /proc/sys /proc/sys
  mount -o remount,bind,ro /proc/sys
  [[ ! -w /proc/sys/vm/overcommit_memory ]] || fail "/proc/sys is still writable"
  mount --make-rshared / # the kubelet needs it. These are new peer groups, so nothing reaches the host
  hostname contained
  ip link set lo up
  unset {http,https}_proxy {HTTP,HTTPS}_PROXY
  "$@"
}

case ${1:-} in
  --stage=mounts) set_up_mounts "${@:2}" ;;
  --stage=inside) run_isolated "${@:2}" ;;
  *) run_on_host "$@" ;;
esac
