# shellcheck shell=bash
# The kubelet's graceful node shutdown. It works only with a system bus, which a node gets on request and until it next boots.

SHUTDOWN_INHIBITOR=/run/dbus/inhibitor

# These three run on a node.
shutdown_enable() {
  [[ -e /run/dbus ]] || start_logind
  await 60 "the kubelet's inhibitor" shutdown_is_inhibited
}

start_logind() {
  mkdir /run/dbus
  # The session's configuration can start none of the host's services.
  dbus-daemon --session --address=unix:path=/run/dbus/system_bus_socket --fork --nopidfile </dev/null &>/dev/null
  setsid --fork /usr/bin/python3 "$LIB/lab/logind.py" "$SHUTDOWN_INHIBITOR" </dev/null &>/run/dbus/log
  await 60 "the stand-in for logind" grep -qx ready /run/dbus/log
  # A kubelet looks for the bus only when it starts.
  kill -KILL "$(pgrep --exact kubelet)"
}

shutdown_begin() {
  shutdown_is_inhibited || die "its kubelet awaits no shutdown; first run: scripts/lab shutdown NODE enable"
  announce_shutdown true
  flock --timeout 120 "$SHUTDOWN_INHIBITOR" true
}

shutdown_cancel() { [[ ! -e /run/dbus ]] || announce_shutdown false; }

shutdown_is_inhibited() { [[ -e $SHUTDOWN_INHIBITOR ]] && ! flock --nonblock "$SHUTDOWN_INHIBITOR" true; }

announce_shutdown() {
  dbus-send --bus=unix:path=/run/dbus/system_bus_socket --type=signal \
    /org/freedesktop/login1 org.freedesktop.login1.Manager.PrepareForShutdown "boolean:$1"
}
