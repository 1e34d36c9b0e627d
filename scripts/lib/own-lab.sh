# shellcheck shell=bash
# Loads the lab's parts for a script that runs a lab of its own.

# The name is the same at each run, so that a run can clear up after one that was killed.
NODEBATON_LAB=${0##*/}-$(cksum <<<"$(readlink -f "$0")" | cut -d' ' -f1)
# shellcheck source=scripts/lib/lab/all.sh
source "$(dirname "${BASH_SOURCE[0]}")/lab/all.sh"

# Fetching waits on the network and compiling on the cores, so they run side by side.
prepare_in_background() { start_background "$REPOSITORY/scripts/lab" prepare; }
await_preparation() { await_background "the lab could not be prepared"; }

# start_background COMMAND...: one at a time. Its output is shown only if it fails.
start_background() {
  BACKGROUND_LOG=$(mktemp)
  # A process group of its own, so that all of it can be stopped.
  set -m
  "$@" </dev/null >"$BACKGROUND_LOG" 2>&1 &
  BACKGROUND=$!
  set +m
}

# await_background COMPLAINT
await_background() {
  wait "$BACKGROUND" || die "$1:"$'\n'"$(<"$BACKGROUND_LOG")"
  rm "$BACKGROUND_LOG"
  BACKGROUND=''
}

# start_own_lab fast|stock|stacked: a light lab with those timings, or a stacked one with stock timings.
start_own_lab() {
  local options=(--timings "$1")
  [[ $1 != stacked ]] || options=(--control-plane stacked --timings stock)
  lab_down
  "$REPOSITORY/scripts/lab" up "${options[@]}"
  "$REPOSITORY/scripts/lab" deploy
}

# Undoes prepare_in_background and start_own_lab, however far they came.
remove_own_lab() {
  stop_background
  lab_down
}

stop_background() {
  [[ ${BACKGROUND:-} ]] || return 0
  kill -TERM -- "-$BACKGROUND" 2>/dev/null || true
  wait "$BACKGROUND" || true
  rm -f "$BACKGROUND_LOG"
}
