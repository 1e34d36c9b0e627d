#!/usr/bin/env bash
# A daemon for tests, run in the rig's scratch directory as: daemon.sh UNIT NAME
# It and its worker hold UNIT.alive, so the kernel says whether two daemons of a unit ever overlap.
# The files NAME.crash, NAME.stubborn and NAME.detached change what it does.
unit=$1 name=$2

if [[ -e $name.detached ]]; then
  for path in /proc/"$$"/fd/*; do
    fd=${path##*/}
    ((fd <= 2 || fd == 255)) || exec {fd}>&-
  done
fi
exec 9>>"$unit.alive"
flock --nonblock 9 || echo "overlap $name" >>journal
echo "start $name" >>journal
[[ ! -e $name.crash ]] || exit 3

[[ ! -e $name.stubborn ]] || trap '' TERM
if [[ -e $name.detached ]]; then setsid sleep 600 & else sleep 600 & fi
echo $! >"$name.worker"
[[ -e $name.stubborn ]] || trap 'echo "stop $name" >>journal; exit 0' TERM
trap 'echo "usr2 $name" >>journal; exit 0' USR2
echo $$ >"$name.pid"
wait
