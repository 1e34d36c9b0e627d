# shellcheck shell=bash
# Checks that a run has left the host as it found it.

# What a lab, a kubelet or buildah would change if it were not contained.
host_state() {
  findmnt --noheadings --list --output TARGET | grep -E "nodebaton|netns|kubelet|containers$|^$TMPDIR" || true
  grep -oE '\b(switch|pods|cable-[0-9]):' /proc/net/dev || true
  grep . /proc/sys/{kernel/{hostname,panic,panic_on_oops},vm/{overcommit_memory,panic_on_oom},net/ipv4/ip_forward}
  find /sys/fs/cgroup -type d -name "nodebaton-lab-$NODEBATON_LAB*" -print -prune 2>/dev/null || true
  ls -d "$LAB"* /run/{containerd,netns/*,nodebaton} /var/lib/{cni,containerd,kubelet} /var/log/pods 2>/dev/null || true
}

# The processes that were started with this run's NODEBATON_LAB or that of one of its labs, which is all but the running script.
leftover_processes() {
  local environ
  for environ in $(env -u NODEBATON_LAB grep -lzsx -E "NODEBATON_LAB=$NODEBATON_LAB(-[1-9])?" /proc/[0-9]*/environ); do
    echo "${environ//[^0-9]/} $(tr '\0' ' ' <"${environ%/*}/cmdline")"
  done
}

# check_leftovers STATE_BEFORE: also checks that TMPDIR, which is this run's own, is empty.
check_leftovers() {
  local changes processes files
  changes=$(diff <(echo "$1") <(host_state)) || die "the host has changed:"$'\n'"$changes"
  processes=$(leftover_processes)
  [[ -z $processes ]] || die "processes are left:"$'\n'"$processes"
  files=$(find "$TMPDIR" -mindepth 1)
  [[ -z $files ]] || die "temporary files are left:"$'\n'"$files"
}
