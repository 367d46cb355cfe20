# shellcheck shell=bash
# The stock programs use fixed ports, so this starts the script again in a network of its own,
# where that is allowed. Root stays itself, and so can still become another user.
isolate=(unshare --net)
"${isolate[@]}" true 2>/dev/null || isolate+=(--map-root-user)
if [ -z "${IN_OWN_NETWORK-}" ] && "${isolate[@]}" true 2>/dev/null; then
    IN_OWN_NETWORK=1 exec "${isolate[@]}" "$0" "$@"
elif [ "${IN_OWN_NETWORK-}" = 1 ]; then
    IN_OWN_NETWORK=set-up
    ip link set lo up
    echo 33614,43414-43421,45248 >/proc/sys/net/ipv4/ip_local_reserved_ports
fi
