# shellcheck shell=bash
# Stands in for kube-proxy on the nodes of a stacked lab, for the one Service that pods need. All of this runs in the hub.
# $LAB/endpoints has the addresses of the Service's EndpointSlice, and $LAB/pinned the one to prefer.

service_follow_endpoints() {
  local addresses slices=$READ_PROXY/apis/discovery.k8s.io/v1/namespaces/default/endpointslices
  while true; do
    curl --fail --silent --no-buffer --max-time 70 \
      "$slices?watch=1&resourceVersion=0&timeoutSeconds=60&fieldSelector=metadata.name=kubernetes" |
      jq --unbuffered --raw-output 'select(.object.kind == "EndpointSlice") | [.object.endpoints[]?.addresses[0]] | join(" ")' |
      while read -r addresses; do
        [[ $addresses == "$(<"$LAB/endpoints")" ]] || with_rules_lock service_set endpoints "$addresses"
      done || true
    sleep 0.5
  done
}

# service_set endpoints|pinned VALUE
service_set() {
  local node
  echo "$2" >"$LAB/$1"
  for node in $(node_numbers); do service_install "$node"; done
}

service_lists() { with_rules_lock grep -qwF "$(node_address "$1")" "$LAB/endpoints"; }

# Only new connections pass these rules. One that is open stays with its server, dead or not.
service_install() {
  local addresses pinned index rule=drop choices=''
  is_stacked || return 0
  read -ra addresses <"$LAB/endpoints"
  pinned=$(<"$LAB/pinned")
  [[ -z $pinned || " ${addresses[*]} " != *" $pinned "* ]] || addresses=("$pinned")
  for index in "${!addresses[@]}"; do choices+="$index: ${addresses[index]}, "; done
  [[ -z $choices ]] || rule="meta l4proto tcp dnat to numgen random mod ${#addresses[@]} map { $choices } : 6443"
  node_nft "$1" <<EOF
add table ip service
flush table ip service
table ip service {
  chain endpoints { $rule; }
  chain pods { type nat hook prerouting priority -100; ip daddr $SERVICE_ADDRESS tcp dport 443 jump endpoints; }
  chain host { type nat hook output priority -100; ip daddr $SERVICE_ADDRESS tcp dport 443 jump endpoints; }
}
EOF
}

# Prints "CLIENT_ADDRESS:PORT SERVER_ADDRESS" for each connection that a node has made through the Service.
service_connections() {
  (node_exec "$1" conntrack --dump --proto tcp --orig-dst "$SERVICE_ADDRESS" 2>/dev/null) |
    sed -E 's/.* src=([0-9.]+) dst=[0-9.]+ sport=([0-9]+) .* src=([0-9.]+) .*/\1:\2 \3/'
}
