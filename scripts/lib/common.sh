# shellcheck shell=bash
# What every script needs: places, messages and waiting.

LIB=$(cd "${BASH_SOURCE[0]%/*}" && pwd)
export REPOSITORY=${LIB%/scripts/lib}
CACHE=${NODEBATON_CACHE:-${XDG_CACHE_HOME:-${HOME:-/root}/.cache}/nodebaton}
# Debian leaves these out for users other than root, and the fence agents and `ip` live there.
PATH=$PATH:/usr/sbin:/sbin

say() { printf '%s\n' "$*" >&2; }

die() {
  say "error: $*"
  exit 1
}

have() { [[ -x $(type -P "$1") ]]; }

# Prints the comment at the top of the running script.
usage() { sed -n '2,/^[^#]/s/^# \{0,1\}//p' "$0"; }

# await SECONDS WHAT COMMAND...: repeats the command until it succeeds.
await() {
  local limit=$1 what=$2 start=$SECONDS output
  shift 2
  until output=$("$@" 2>&1); do
    ((SECONDS - start < limit)) || die "waited ${limit}s for $what${output:+: $output}"
    if ((SECONDS - start < 2)); then sleep 0.05; else sleep 0.5; fi
  done
}

# quietly COMMAND...: shows the command's output only if it fails.
quietly() {
  local output
  output=$("$@" 2>&1) || die "this failed: $*"$'\n'"$output"
}

# on_exit COMMAND: runs it however this shell ends. A second interrupt does not cut it short.
on_exit() {
  # shellcheck disable=SC2064 # The command is meant to be fixed now.
  trap "trap '' INT TERM HUP; $1" EXIT
  trap 'exit 130' INT
  trap 'exit 143' TERM
  trap 'exit 129' HUP
}

# cached NAME FUNCTION: has the function fill the directory $CACHE/NAME, once and completely.
cached() (
  local dir=$CACHE/$1
  [[ ! -e $dir/.complete ]] || return 0
  mkdir -p "$CACHE"
  exec 9>"$dir.lock"
  flock 9
  [[ ! -e $dir/.complete ]] || return 0
  rm -rf "$dir"
  mkdir "$dir"
  "$2" "$dir"
  touch "$dir/.complete"
)

# at_least HAVE WANT: compares versions.
at_least() { printf '%s\n' "$2" "$1" | sort --check=quiet --version-sort; }
