# shellcheck shell=bash
# Certificates, etcd and Kubernetes' three servers. They run in the hub, on no node, so no fence stops them.

NEW_KEY=(openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -noenc -days 365)

control_plane_start() {
  local pki=$LAB/pki
  quietly "${NEW_KEY[@]}" -subj /CN=nodebaton-lab -keyout "$pki/ca.key" -out "$pki/ca.crt"
  quietly openssl ecparam -name prime256v1 -genkey -noout -out "$pki/tokens.key"
  issue_certificate apiserver /CN=kube-apiserver -addext "subjectAltName=IP:$HUB_ADDRESS,IP:10.96.0.1"
  write_kubeconfig admin /O=system:masters/CN=admin

  # A lone member has nobody to send heartbeats to, and they would keep it awake.
  ETCD_UNSUPPORTED_ARCH=$(go_architecture) detach etcd etcd --data-dir "$LAB/etcd" \
    --heartbeat-interval 500 --election-timeout 2500
  write_audit_policy
  api_server_on
  controllers_on
  # The tests poll through this, because each start of kubectl takes a tenth of a second of a core.
  detach kubectl-proxy kubectl --kubeconfig "$pki/admin.conf" proxy --port 8001 --reject-methods '^(POST|PUT|PATCH|DELETE)$'
}

controllers_on() {
  local pki=$LAB/pki timings=()
  [[ $(<"$LAB/timings") == stock ]] || timings=(--node-monitor-period 1s --node-monitor-grace-period 15s)
  start_controller kube-controller-manager "${timings[@]}" \
    --service-account-private-key-file "$pki/tokens.key" --root-ca-file "$pki/ca.crt" \
    --flex-volume-plugin-dir "$LAB/flex-volumes"
  start_controller kube-scheduler
}

# start_controller PROGRAM ARGUMENTS...
start_controller() {
  lock_is_held "$LAB/$1.lock" || detach "$1" flock --close "$LAB/$1.lock" "$@" \
    --kubeconfig "$LAB/pki/admin.conf" --leader-elect=false --secure-port 0
}

# Killed and not frozen, so that they do not act on old news when they are back.
controllers_off() {
  local program
  for program in kube-controller-manager kube-scheduler; do
    lock_is_held "$LAB/$program.lock" || continue
    signal_server KILL "$program"
    await 60 "$program to die" lock_is_free "$LAB/$program.lock"
  done
}

# Returns when it is ready, whether it was off, frozen or on.
api_server_on() {
  local pki=$LAB/pki
  if lock_is_held "$LAB/api-server.lock"; then signal_api_server CONT; else start_api_server; fi
  await 180 "the API server" curl --fail --silent --show-error --max-time 10 --cacert "$pki/ca.crt" \
    --cert "$pki/admin.crt" --key "$pki/admin.key" "https://$HUB_ADDRESS:6443/readyz"
}

api_server_off() {
  lock_is_held "$LAB/api-server.lock" || return 0
  signal_api_server KILL
  await 60 "the API server to die" lock_is_free "$LAB/api-server.lock"
}

# Connections are accepted and requests wait, as on a server that is overloaded.
api_server_frozen() { signal_api_server STOP; }

signal_api_server() { signal_server "$1" kube-apiserver; }

# signal_server SIGNAL PROGRAM: the hub sees only the lab's processes. The kernel keeps 15 characters of a name.
signal_server() { kill "-$1" "$(ps -C "${2:0:15}" -o pid:1=)"; }

start_api_server() {
  local pki=$LAB/pki
  detach kube-apiserver flock --close "$LAB/api-server.lock" kube-apiserver --etcd-servers http://127.0.0.1:2379 \
    --bind-address "$HUB_ADDRESS" --advertise-address "$HUB_ADDRESS" --service-cluster-ip-range 10.96.0.0/24 \
    --tls-cert-file "$pki/apiserver.crt" --tls-private-key-file "$pki/apiserver.key" --client-ca-file "$pki/ca.crt" \
    --authorization-mode Node,RBAC --enable-admission-plugins NodeRestriction --allow-privileged \
    --kubelet-client-certificate "$pki/admin.crt" --kubelet-client-key "$pki/admin.key" \
    --kubelet-preferred-address-types InternalIP --service-account-issuer https://kubernetes.default.svc \
    --service-account-key-file "$pki/tokens.key" --service-account-signing-key-file "$pki/tokens.key" \
    --audit-policy-file "$LAB/audit.yaml" --audit-log-path "$LAB/log/agent-requests.json"
}

# One line for each request of an agent. The two trusted ones share an account, so no metric tells them apart.
write_audit_policy() {
  cat >"$LAB/audit.yaml" <<EOF
apiVersion: audit.k8s.io/v1
kind: Policy
omitStages: [ResponseStarted, ResponseComplete]
rules:
  - {level: Metadata, userGroups: ["system:serviceaccounts:nodebaton"]}
EOF
}

# issue_certificate NAME SUBJECT [OPENSSL ARGUMENTS...]
issue_certificate() {
  quietly "${NEW_KEY[@]}" -CA "$LAB/pki/ca.crt" -CAkey "$LAB/pki/ca.key" -subj "$2" \
    -keyout "$LAB/pki/$1.key" -out "$LAB/pki/$1.crt" -addext basicConstraints=critical,CA:FALSE \
    -addext extendedKeyUsage=clientAuth,serverAuth "${@:3}"
}

# write_kubeconfig NAME SUBJECT
write_kubeconfig() {
  issue_certificate "$1" "$2"
  install --mode 600 /dev/stdin "$LAB/pki/$1.conf" <<EOF
apiVersion: v1
kind: Config
current-context: lab
contexts:
  - name: lab
    context: {cluster: lab, user: $1}
clusters:
  - name: lab
    cluster: {server: "https://$HUB_ADDRESS:6443", certificate-authority: $LAB/pki/ca.crt}
users:
  - name: $1
    user: {client-certificate: $LAB/pki/$1.crt, client-key: $LAB/pki/$1.key}
EOF
}
