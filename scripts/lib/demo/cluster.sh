# shellcheck shell=bash
# The demo on the lab.

NODES=(node-1 node-2 node-3)

kubectl() { in_network kubectl "$@"; }

demo_on_cluster() {
  scene "Building, and starting a cluster of three nodes"
  tell "The first run fetches Kubernetes and builds the images, which takes a few minutes."
  need_packages "${BUILD_PACKAGES[@]}" "${LAB_PACKAGES[@]}"
  prepare_in_background
  need_programs
  await_preparation
  start_own_lab fast
  show kubectl get pods --namespace nodebaton --output custom-columns=POD:.metadata.name,NODE:.spec.nodeName
  upgrade_under_traffic
  roll_back_bad_release
  stop_background
  fence_unplugged_node
}

upgrade_under_traffic() {
  local node
  scene "1. An upgrade under traffic"
  tell "A web server owns port 8080 of every node. A client for each keeps asking it."
  tell "It is daemonset/examples/web.yaml, with --keep-sockets so that clients wait for the next daemon."
  tell "busybox's httpd has no graceful stop, so a request that it is answering at that moment can still fail."
  sed 's/^\( *\)- --unit=web$/&\n\1- --keep-sockets/' daemonset/examples/web.yaml | kubectl apply -f - | indent
  await 180 "v1 on every node" web_pods_are "v1 v1 v1"
  # Pods that are younger than minReadySeconds would all be replaced at once.
  quietly kubectl rollout status daemonset/web --timeout 180s
  for node in "${NODES[@]}"; do start_client "$node" "$(node_address "${node#node-}")" 8080 exec_in_network; done
  show kubectl set env daemonset/web VERSION=v2
  tell "One node at a time, the new pod starts beside the old and takes the port. The old one stands by for 10 s."
  for node in 1 2 3; do await 180 "hand-off $node of 3" handoffs_number_at_least "$node" && tell "    $node of 3 handed over"; done
  await 180 "the old pods to go" web_pods_are "v2 v2 v2"
  tell "What the clients saw:"
  for node in "${NODES[@]}"; do report_traffic "$node" "v1 v2"; done
  show_handoffs
}

roll_back_bad_release() {
  local node first
  scene "2. A bad release"
  tell "v3 gets ready, and crashes 3 s later."
  show kubectl set env daemonset/web VERSION=v3 BROKEN=crash
  await 180 "the rollback" handoffs_include RolledBack
  first=$(handoffs | awk '$2 == "RolledBack" { print $1 }')
  tell "The parked v2 has taken the port back on $first. Waiting out minReadySeconds, to see that the rollout stays stopped."
  sleep 12
  show kubectl get pods --selector app=web --sort-by .spec.nodeName --output \
    'custom-columns=NODE:.spec.nodeName,VERSION:.spec.containers[0].env[0].value,READY:.status.containerStatuses[0].ready'
  web_pods_are "v2 v2 v2 v3(unready)"
  tell "What the clients saw:"
  for node in "${NODES[@]}"; do
    if [[ $node == "$first" ]]; then report_traffic "$node" "v2 v3 v2"; else report_traffic "$node" v2; fi
  done
  show_handoffs
  show kubectl rollout undo daemonset/web
  await 180 "the bad pod to go" web_pods_are "v2 v2 v2"
}

web_pods_are() {
  expect "the web pods" "$(kubectl get pods --selector app=web --output json | jq -r '[.items[] |
    (.spec.containers[0].env[] | select(.name == "VERSION").value)
    + if .status.containerStatuses[0].ready then "" else "(unready)" end] | sort | join(" ")')" "$1"
}

# Each node's last hand-off, from its annotation.
handoffs() {
  kubectl get nodes --output json | jq -r '.items[].metadata | .name as $node
    | .annotations["nodebaton.io/handoff"] // empty | fromjson | .units["default/web/web"].last // empty
    | "\($node) \(.result) with a gap of \(.gapMs) ms\(if .reason then ": " + .reason else "" end)"'
}

handoffs_include() { [[ $(handoffs) == *" $1 "* ]]; }
handoffs_number_at_least() { (($(handoffs | grep -c HandedOver) >= $1)); }

show_handoffs() {
  tell "What each Node's annotation nodebaton.io/handoff says:"
  handoffs | indent
}

fence_unplugged_node() {
  local writes=$LAB/shared/writes start before moved
  scene "3. An unplugged node"
  tell "A StatefulSet pod appends to a file on shared storage. Two copies must never do so at once."
  show kubectl apply -f scripts/lib/demo/writer.yaml
  await 180 "the writer to start on node-3" grep -qx node-3 "$writes"
  show scripts/lab link node-3 down
  await 120 "Kubernetes to notice" node_is Unknown
  before=$(wc -l <"$writes")
  await 30 "more writes" awk -v before="$before" 'END { exit NR <= before }' "$writes"
  tell "Kubernetes has lost node-3, but the pod there is still writing. It cannot be replaced until the node is proved off."

  start=$(milliseconds)
  show kubectl apply -f daemonset/examples/fencing.yaml
  await 180 "the writer to start elsewhere" grep -qvx node-3 "$writes"
  moved=$(tail -n 1 "$writes")
  tell "$(seconds_since "$start") after the order, the pod writes from $moved."
  await 180 "the BMC to switch the node on again" bmc_record_is "off on"
  show scripts/lab bmc node-3 record
  show scripts/lab link node-3 up
  await 240 "the node to return" node_is True
  await 240 "the job to succeed" job_is Succeeded
  await 120 "the taints to go" node_is_untainted
  tell "node-3 has booted, and is Ready and untainted. The job's Events:"
  kubectl events --namespace nodebaton --for fencejob/node-3 --output json | jq -r '.items[] | "\(.reason): \(.message)"' | indent
  show kubectl get fencejobs --namespace nodebaton
  tell "The shared file, as runs of lines by one node:"
  uniq -c "$writes"
  expect "the order of writers" "$(uniq "$writes" | xargs)" "node-3 $moved"
  bmc_record_is "off on"
}

node_is() {
  expect "node-3's readiness" "$(kubectl get node node-3 --output 'jsonpath={.status.conditions[?(@.type=="Ready")].status}')" "$1"
}

node_is_untainted() { expect "node-3's taints" "$(kubectl get node node-3 --output 'jsonpath={.spec.taints}' || echo unknown)" ""; }
job_is() { expect "the job's phase" "$(kubectl get fencejob node-3 --namespace nodebaton --output 'jsonpath={.status.phase}')" "$1"; }
bmc_record_is() { expect "the BMC's record" "$(scripts/lab bmc node-3 record | cut -d' ' -f2 | xargs)" "$1"; }
