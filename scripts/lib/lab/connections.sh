# shellcheck shell=bash
# The connections of agents and kubelets to the API servers: listing, stalling and moving them. All of this runs in the hub.

TO_API_SERVERS='( dport = :443 or dport = :6443 )'

# Prints "agent|kubelet PORT DIALLED_ADDRESS SERVER_ADDRESS" for each that a node has open.
node_connections() {
  local sockets client port dialled source server
  local -A servers=()
  sockets=$(node_exec "$1" ss --no-header --tcp --numeric --processes state established "$TO_API_SERVERS")
  if is_stacked; then
    while read -r source server; do servers[$HUB_ADDRESS $source]=$server; done < <(balancer_connections)
    while read -r source server; do servers[$SERVICE_ADDRESS $source]=$server; done < <(service_connections "$1")
  fi
  sed -En 's/.*:([0-9]+) +([0-9.]+):[0-9]+ +users:\(\("(nodebaton|kubelet)".*/\3 \1 \2/p' <<<"$sockets" |
    while read -r client port dialled; do
      echo "${client/nodebaton/agent} $port $dialled ${servers[$dialled $(node_address "$1"):$port]:-$dialled}"
    done
}

# Prints "agent|kubelet NODE" for each. One that the load balancer has not yet passed on is left out.
list_connections() {
  local client server node
  node_connections "$1" | while read -r client _ _ server; do
    for node in $(stacked_nodes); do [[ $server != "$(node_address "$node")" ]] || echo "$client node-$node"; done
  done | sort
}

# stall_connections NUMBER agent|kubelet
stall_connections() {
  local address connections port dialled server elements=()
  address=$(node_address "$1")
  connections=$(node_connections "$1" | grep "^$2 ") || die "the $2 of node-$1 has no connection to an API server"
  [[ ! -e $LAB/filters/stalled-$address ]] || mapfile -t elements <"$LAB/filters/stalled-$address"
  # Requests arrive with the server's address, and answers may arrive with the Service's.
  while read -r _ port dialled server; do
    elements+=("$address . $port . $dialled" "$address . $port . $server")
  done <<<"$connections"
  with_rules_lock set_filter stalled "$address" "${elements[@]}"
  # A new connection that got one of these ports would be silent too.
  stalled_ports "$1" | paste -sd, | node_exec "$1" tee /proc/sys/net/ipv4/ip_local_reserved_ports >/dev/null
}

# They are reset, since TCP's back-off would keep them silent for a long time yet.
end_stalls() {
  local address
  address=$(node_address "$1")
  [[ -e $LAB/filters/stalled-$address ]] || return 0
  ! node_is_on "$1" || stalled_ports "$1" | reset_connections "$1"
  with_rules_lock set_filter stalled "$address"
}

stalled_ports() { cut -d' ' -f3 "$LAB/filters/stalled-$(node_address "$1")"; }

# reset_connections NUMBER: those from the local ports on standard input.
reset_connections() {
  local ports
  ports=$(sed 's/^/or sport = :/' | xargs)
  [[ -z $ports ]] || quietly node_exec "$1" ss --kill --tcp "$TO_API_SERVERS and ( ${ports#or } )"
}

# New connections go to this node's API server for as long as it is in service, and those to the others are reset.
api_server_pin() {
  local pinned node
  pinned=$(node_address "$1")
  balancer_pin "$1"
  with_rules_lock service_set pinned "$pinned"
  for node in $(node_numbers); do
    node_is_on "$node" || continue
    node_connections "$node" | awk -v pinned="$pinned" '$4 != pinned { print $2 }' | reset_connections "$node"
  done
}

api_server_unpin() {
  balancer_pin none
  with_rules_lock service_set pinned ''
}
