# shellcheck shell=bash
# Each node's BMC: OpenIPMI's simulator, wired to the node's power. It stays reachable when the node is unplugged.

bmc_port() { echo "623$1"; }

# SMBIOS stores a UUID's first three fields with their low byte first, and most BMCs pass those bytes on.
smbios_bytes() { sed -E 's/^(..)(..)(..)(..)-(..)(..)-(..)(..)-(....)-/\4\3\2\1\6\5\8\7\9/' <<<"$1"; }

# write_bmc_files DIR ADDRESS PORT UUID COMMAND: the simulator calls COMMAND to read and switch the power.
write_bmc_files() {
  mkdir -p "$1/state"
  cat >"$1/lan.conf" <<EOF
name "bmc"
set_working_mc 0x20
startlan 1
  addr $2 $3
  priv_limit admin
  allowed_auths_admin md5
  guid $(smbios_bytes "$4")
endlan
chassis_control "$5"
user 2 true "admin" "secret" admin 63 md5
EOF
  # One controller at the usual address. 0x80 says that it is a chassis device.
  cat >"$1/commands" <<EOF
mc_setbmc 0x20
mc_add 0x20 0 no-device-sdrs 1 1 0 0x80 0 0
mc_enable 0x20
EOF
}

bmc_start() {
  local dir=$LAB/node-$1/bmc
  write_bmc_files "$dir" "$HUB_ADDRESS" "$(bmc_port "$1")" "$(node_uuid "$1")" "$CALL bmc_chassis $1"
  touch "$dir/record"
  detach "bmc-$1" ipmi_sim -n -c "$dir/lan.conf" -f "$dir/commands" -s "$dir/state"
}

bmc_chassis() {
  local node=$1 request=${*:2} dir=$LAB/node-$1/bmc
  [[ $request != set* || ! -e $dir/stuck ]] || return 0
  case $request in
    "get power") if node_is_on "$node"; then echo power:1; else echo power:0; fi ;;
    "set power 0" | "set shutdown 1") switch_power "$node" off "$dir/record" ;;
    "set power 1") switch_power "$node" on "$dir/record" ;;
    "set reset 1")
      node_is_on "$node" || return 0
      switch_power "$node" off "$dir/record"
      switch_power "$node" on "$dir/record"
      ;;
    *) die "the BMC cannot $request" ;;
  esac
}

# bmc_set NUMBER ok|silent|stuck
bmc_set() {
  local stuck=$LAB/node-$1/bmc/stuck element
  element="element ip lab silent_bmcs { $(bmc_port "$1") }"
  if [[ $2 == stuck ]]; then touch "$stuck"; else rm -f "$stuck"; fi
  # Dropped packets, since a stopped simulator would act on them when it woke. Deleting needs the element to exist.
  if [[ $2 == silent ]]; then nft "add $element"; else nft "add $element; delete $element"; fi
}
