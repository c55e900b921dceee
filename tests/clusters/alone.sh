#!/bin/sh
# Runs a command as if on a host of its own, which has no network but loopback. Slurm and Ray listen
# on every interface and leave processes behind. Here they reach nothing, and end with the command.
set -eu
[ "$(id -u)" = 0 ] || as_root=--map-root-user
exec unshare ${as_root:-} --net --uts --mount --pid --mount-proc --kill-child sh -euc '
    ip link set lo up
    # With no address but 127.0.0.1, glibc takes the host to have no IPv4, and resolves no name.
    ip address add 127.0.0.2/8 dev lo
    hostname localhost
    without_dns=$(mktemp)
    echo "hosts: files" >"$without_dns"
    mount --bind "$without_dns" /etc/nsswitch.conf
    rm "$without_dns"
    "$@"' sh "$@"
