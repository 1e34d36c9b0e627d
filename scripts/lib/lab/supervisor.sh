# shellcheck shell=bash
# Keeps the control plane's servers running, as a kubelet does its static pods, unless they are switched off.
# HOST is `hub` or a node's number. A server that is switched off stays so across boots.

# supervise HOST PROGRAM: runs on that host. The function run_PROGRAM must replace its process with the server.
supervise() {
  local state=$LAB/servers/$1-$2
  while true; do
    (
      flock 9
      # Under the lock, so that whoever has made this file and then finds the lock free knows that nothing will start.
      [[ ! -e $state.off ]] || exit 0
      echo "$BASHPID" >"$state.pid"
      "run_$2" "$1"
    ) 9>"$state.lock" || true
    rm -f "$state.pid"
    sleep 0.5
  done
}

# server_on HOST PROGRAM: this and the rest run in the hub.
server_on() {
  rm -f "$LAB/servers/$1-$2.off"
  server_signal "$1" "$2" CONT
}

server_off() {
  touch "$LAB/servers/$1-$2.off"
  await 60 "$2 to die" kill_server "$1" "$2"
}

kill_server() {
  server_signal "$1" "$2" KILL
  lock_is_free "$LAB/servers/$1-$2.lock"
}

# server_signal HOST PROGRAM SIGNAL: does nothing to a server that is not running, or that ends meanwhile.
server_signal() (
  local state=$LAB/servers/$1-$2 enter=()
  lock_is_held "$state.lock" && [[ -s $state.pid ]] || return 0
  [[ $1 == hub ]] || enter=(node_exec "$1")
  ("${enter[@]}" kill "-$3" "$(<"$state.pid")") || true
)

# The process ids of a node's last boot mean nothing in its next.
forget_server_pids() { rm -f "$LAB/servers/$1"-*.pid; }
