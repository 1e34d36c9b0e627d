# shellcheck shell=bash
# Loads the lab's parts for a script that runs a lab of its own.

# The name is the same at each run, so that a run can clear up after one that was killed.
NODEBATON_LAB=${0##*/}-$(cksum <<<"$(readlink -f "$0")" | cut -d' ' -f1)
# shellcheck source=scripts/lib/lab/all.sh
source "$(dirname "${BASH_SOURCE[0]}")/lab/all.sh"

# Fetching waits on the network and compiling on the cores, so they run side by side.
prepare_in_background() {
  PREPARE_LOG=$(mktemp)
  # A process group of its own, so that all of it can be stopped.
  set -m
  "$REPOSITORY/scripts/lab" prepare </dev/null >"$PREPARE_LOG" 2>&1 &
  PREPARING=$!
  set +m
}

await_preparation() {
  wait "$PREPARING" || die "the lab could not be prepared:"$'\n'"$(<"$PREPARE_LOG")"
  rm "$PREPARE_LOG"
  PREPARING=''
}

start_own_lab() {
  lab_down
  "$REPOSITORY/scripts/lab" up
  "$REPOSITORY/scripts/lab" deploy
}

# Undoes prepare_in_background and start_own_lab, however far they came.
remove_own_lab() {
  if [[ ${PREPARING:-} ]]; then
    kill -TERM -- "-$PREPARING" 2>/dev/null || true
    wait "$PREPARING" || true
    rm -f "$PREPARE_LOG"
  fi
  lab_down
}
