# shellcheck shell=bash
# Each node gets a cgroup in every hierarchy, and sees it as the root.
# $LAB/cgroups has a line "CONTROLLERS DIRECTORY" for each hierarchy, written before the directory is made.

V2_CONTROLLERS=(cpu cpuset memory pids)
# The controllers that some lab switched on at the host's root. The last lab to go switches them off.
BORROWED_CONTROLLERS=$LABS/.controllers

host_has_cgroup_v2() { [[ -e /sys/fs/cgroup/cgroup.controllers ]]; }

cgroups_create() {
  if host_has_cgroup_v2; then create_v2_cgroup; else create_v1_cgroups; fi
}

# Below the caller's own, so that the caller's limits still apply. A hybrid host's v2 tree has no controllers to offer.
create_v1_cgroups() {
  local controllers own mount root dir
  while IFS=: read -r _ controllers own; do
    [[ $controllers ]] || continue
    read -r mount root < <(findmnt --noheadings --first-only -t cgroup -O "$controllers" -o TARGET,FSROOT) || continue
    own=${own#"${root%/}"}
    dir=$mount${own%/}/nodebaton-lab-$NODEBATON_LAB
    echo "$controllers $dir" >>"$LAB/cgroups"
    make_cgroup "$dir"
  done </proc/self/cgroup
}

# Below the root, because a v2 cgroup with processes in it, as the caller's is, cannot pass controllers on.
create_v2_cgroup() {
  local root=/sys/fs/cgroup dir=/sys/fs/cgroup/nodebaton-lab-$NODEBATON_LAB controller
  echo "v2 $dir" >>"$LAB/cgroups"
  make_cgroup "$dir"
  for controller in "${V2_CONTROLLERS[@]}"; do
    grep -qw "$controller" "$root/cgroup.controllers" || continue
    if ! grep -qw "$controller" "$root/cgroup.subtree_control"; then
      echo "$controller" >>"$BORROWED_CONTROLLERS"
      echo "+$controller" >"$root/cgroup.subtree_control"
    fi
    echo "+$controller" >"$dir/cgroup.subtree_control"
  done
}

make_cgroup() {
  local file
  mkdir -p "$1"
  # A new v1 cpuset has no CPUs, and admits no process until it does.
  [[ -e $1/tasks && -e $1/cpuset.cpus ]] || return 0
  for file in cpuset.cpus cpuset.mems; do cat "$1/../$file" >"$1/$file"; done
}

# Moves this process into fresh cgroups for the node.
cgroups_enter() {
  local dir
  while read -r _ dir; do
    remove_cgroup "$dir/node-$1"
    make_cgroup "$dir/node-$1"
    echo "$BASHPID" >"$dir/node-$1/cgroup.procs"
  done <"$LAB/cgroups"
}

# Runs in the node, whose cgroup namespace makes these mounts show its own part only.
cgroups_mount() {
  local controllers name alias
  if [[ $(<"$LAB/cgroups") == v2\ * ]]; then
    mount -t cgroup2 cgroup2 /sys/fs/cgroup
    vacate_v2_root
    return
  fi
  mount -t tmpfs -o mode=755 tmpfs /sys/fs/cgroup
  while read -r controllers _; do
    name=${controllers#name=}
    mkdir "/sys/fs/cgroup/$name"
    [[ $name == "$controllers" ]] || controllers=none,$controllers
    mount -t cgroup -o "$controllers" cgroup "/sys/fs/cgroup/$name"
    [[ $name == *,* ]] || continue
    for alias in ${name//,/ }; do ln -s "$name" "/sys/fs/cgroup/$alias"; done
  done <"$LAB/cgroups"
}

# The node's root must be empty to pass controllers on to containers. Only this process is in it: see node_init.
vacate_v2_root() {
  local controller
  mkdir /sys/fs/cgroup/init
  echo "$BASHPID" >/sys/fs/cgroup/init/cgroup.procs
  for controller in $(</sys/fs/cgroup/cgroup.controllers); do
    echo "+$controller" >/sys/fs/cgroup/cgroup.subtree_control
  done
}

cgroups_remove() {
  local dir
  [[ -e $LAB/cgroups ]] || return 0
  while read -r _ dir; do remove_cgroup "$dir"; done <"$LAB/cgroups"
}

# The kernel may hold on to a cgroup for a moment after its last process has gone.
remove_cgroup() { [[ ! -d $1 ]] || await 30 "the cgroup $1 to empty" find "$1" -depth -type d -delete; }

cgroups_return_controllers() {
  local controller
  [[ -e $BORROWED_CONTROLLERS ]] || return 0
  while read -r controller; do
    # This fails if something else has come to use the controller, and then it should stay.
    echo "-$controller" 2>/dev/null >/sys/fs/cgroup/cgroup.subtree_control || true
  done <"$BORROWED_CONTROLLERS"
  rm "$BORROWED_CONTROLLERS"
}
