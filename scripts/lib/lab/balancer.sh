# shellcheck shell=bash
# HAProxy in the hub, which gives the API servers of a stacked control plane one address. It passes TLS through.
# The backend `nodes` serves the kubelets and the external host. It notices a dead server only by its health checks,
# and leaves that server's connections silent. The backend `admin` serves the hub, and is told of each fault at once.

BALANCER_CONTROL_PORT=8002

balancer_start() {
  local node servers='' pins=''
  for node in $(stacked_nodes); do
    servers+="  server node-$node $(node_address "$node"):6443"$'\n'
    pins+="  use-server node-$node if { var(proc.pinned) -m str $node }"$'\n'
  done
  cat >"$LAB/haproxy.cfg" <<EOF
global
  nbthread 1
  maxconn 400
  stats socket ipv4@127.0.0.1:$BALANCER_CONTROL_PORT level admin
defaults
  mode tcp
  timeout connect 2s
  timeout check 5s
  timeout client 1h
  timeout server 1h
  option redispatch 1
  option httpchk GET /readyz
  default-server check check-ssl verify none inter 2s downinter 1s
frontend api
  bind $HUB_ADDRESS:6443
  use_backend admin if { src $HUB_ADDRESS }
  default_backend nodes
backend nodes
  balance roundrobin
$pins$servers
# One server at a time, so that no request meets a cache that has not seen the one before.
backend admin
  balance source
  hash-type consistent
  # The lab reports real faults itself, so slow checks mean only that the machine is busy.
  default-server fall 30
$servers
EOF
  detach haproxy haproxy -db -f "$LAB/haproxy.cfg"
  await 60 "the load balancer" balancer_command "show info"
}

balancer_command() (
  exec 7<>"/dev/tcp/127.0.0.1/$BALANCER_CONTROL_PORT" || return
  echo "$1" >&7
  cat <&7
)

# Moves the hub's clients off a node's API server until it passes its health checks again.
balancer_withdraw() {
  runs_control_plane "$1" || return 0
  balancer_command "set server admin/node-$1 health down; shutdown sessions server admin/node-$1" >/dev/null
}

balancer_uses() { (($(balancer_command "show stat" | grep -c "^[a-z]*,node-$1,.*,UP,") == 2)); }

# balancer_pin NUMBER|none
balancer_pin() { balancer_command "experimental-mode on; set var proc.pinned str($1)" >/dev/null; }

# Prints "CLIENT_ADDRESS:PORT SERVER_ADDRESS" for each connection.
balancer_connections() {
  local client node
  balancer_command "show sess" | sed -n 's/.* src=\([0-9.:]*\) .* be=nodes srv=node-\([1-9]\) .*/\1 \2/p' |
    while read -r client node; do echo "$client $(node_address "$node")"; done
}
