# shellcheck shell=bash
# A node's power and its network cable. Whatever changes them runs in the hub.

# The lock is held by the parent of the node's first process. The kernel lets that process be reaped only
# after every other in its namespace, so "off" means that all of them are dead.
node_is_on() { lock_is_held "$LAB/node-$1/power.lock"; }
power_status() { if node_is_on "$1"; then echo on; else echo off; fi; }

# switch_power NUMBER on|off [RECORD]: a change is appended to the file RECORD.
switch_power() (
  exec 9>"$LAB/node-$1/switch.lock"
  flock 9
  [[ $(power_status "$1") != "$2" ]] || return 0
  # First the record: whoever sees the new state may count on finding it.
  [[ -z ${3:-} ]] || echo "$(date --utc +%FT%T.%3NZ) $2" >>"$3"
  "power_$2" "$1"
)

power_on() {
  local dir=$LAB/node-$1
  rm -f "$dir/init.pid"
  remove_cable "$1"
  end_stalls "$1"
  detach "node-$1" flock --close "$dir/power.lock" \
    unshare --net --mount --pid --uts --ipc --fork --kill-child "$CALL" node_init "$1"
  await 60 "node-$1 to start" test -s "$dir/init.pid"
  with_rules_lock install_node_rules "$1"
  # The same hardware address at every boot, or the neighbours' caches would be wrong for a while.
  ip link add "cable-$1" master switch type veth peer name eth0 address "02:00:0a:4d:00:1$1" netns "$(<"$dir/init.pid")"
  [[ -e $dir/unplugged ]] || ip link set "cable-$1" up
}

power_off() {
  # A machine that loses power does not get to close its connections.
  remove_cable "$1"
  kill -KILL "$(<"$LAB/node-$1/init.pid")"
  balancer_withdraw "$1"
  await 120 "the processes of node-$1 to die" lock_is_free "$LAB/node-$1/power.lock"
}

remove_cable() { ip link delete "cable-$1" 2>/dev/null || true; }

# switch_link NUMBER up|down|no-api: it stays so across boots.
switch_link() (
  exec 9>"$LAB/node-$1/switch.lock"
  flock 9
  set_api_access "$(node_address "$1")" "$2"
  [[ $2 != up ]] || end_stalls "$1"
  if [[ $2 == down ]]; then touch "$LAB/node-$1/unplugged"; else rm -f "$LAB/node-$1/unplugged"; fi
  ! node_is_on "$1" || ip link set "cable-$1" "${2/no-api/up}"
  [[ $2 != down ]] || balancer_withdraw "$1"
)
