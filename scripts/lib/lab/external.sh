# shellcheck shell=bash
# A host outside the cluster, and a second BMC for each node on a network that only that host has.
# What is written to its /etc, /usr/local and /var/lib goes when it is switched off. All of this runs in the hub.

EXTERNAL_ADDRESS=10.77.0.50
EXTERNAL_BMC_ADDRESS=10.79.0.1

external_on() {
  local dir=$LAB/external node
  lock_is_free "$dir/power.lock" || die "the external host is on already"
  rm -rf "$dir"
  mkdir "$dir"
  detach external flock --close "$dir/power.lock" unshare --net --mount --pid --uts --fork --kill-child "$CALL" external_boot
  await 60 "the external host" test -e "$dir/ready"
  ip link add cable-external master switch up type veth peer name eth0 address 02:00:0a:4d:00:50 netns "$(<"$dir/init.pid")"
  (external_exec sh -c "ip address add $EXTERNAL_ADDRESS/24 dev eth0 && ip link set eth0 up")
  external_link up
  for node in $(node_numbers); do external_bmc_start "$node"; done
}

external_off() {
  local dir=$LAB/external file
  lock_is_held "$dir/power.lock" || return 0
  ip link delete cable-external 2>/dev/null || true
  for file in "$dir"/bmc-*/pid "$dir/init.pid"; do [[ ! -s $file ]] || kill -KILL "$(<"$file")" || true; done
  await 60 "the external host to die" lock_is_free "$dir/power.lock"
}

external_boot() {
  local dir=$LAB/external place
  become_init "$dir/init.pid"
  echo external >/proc/sys/kernel/hostname
  for place in /run /tmp /usr/local /var/lib /var/log; do mount -t tmpfs -o mode=755 tmpfs "$place"; done
  chmod 1777 /tmp
  mkdir /run/etc /run/etc-work /usr/local/{bin,sbin}
  mount -t overlay -o lowerdir=/etc,upperdir=/run/etc,workdir=/run/etc-work overlay /etc
  mount --bind "$LAB/shared" /srv
  install "$LIB/lab/systemctl" /usr/local/sbin/
  ip link set lo up
  ip address add "$EXTERNAL_BMC_ADDRESS/32" dev lo
  touch "$dir/ready"
  reap_for_ever
}

# It is in the host's network, and goes back to the hub's to switch its node.
external_bmc_start() {
  local dir=$LAB/external/bmc-$1
  write_bmc_files "$dir" "$EXTERNAL_BMC_ADDRESS" "$(bmc_port "$1")" "$(node_uuid "$1")" \
    "nsenter --net=/proc/1/ns/net $CALL bmc_chassis $1"
  sed -i 's/"secret"/"outside-only"/' "$dir/lan.conf"
  # shellcheck disable=SC2016 # For the inner shell.
  detach "external-bmc-$1" nsenter --target "$(<"$LAB/external/init.pid")" --net \
    sh -c 'echo $$ >"$0/pid" && exec ipmi_sim -n -c "$0/lan.conf" -f "$0/commands" -s "$0/state"' "$dir"
  await 60 "the external BMC of node-$1" test -s "$dir/pid"
}

external_link() { set_api_access "$EXTERNAL_ADDRESS" "$1"; }

external_exec() {
  lock_is_held "$LAB/external/power.lock" || die "the external host is off"
  exec nsenter --target "$(<"$LAB/external/init.pid")" --net --mount --pid --uts \
    env PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin "$@"
}
