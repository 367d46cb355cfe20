# shellcheck shell=bash
# For scripts that run on two nodes at once, in the lab or on real hosts. They need:
#   NODE    0 or 1
#   RAILS   this node's netdevs, in the order of the other's
#   OUT     a folder that both nodes can write, empty at the start

: "${NODE:?}" "${RAILS:?}" "${OUT:?}"
# shellcheck source=c-tests/report.sh
. "$(dirname "${BASH_SOURCE[0]}")/report.sh"
read -ra rails <<<"$RAILS"
scratch=$(mktemp -d)
trap 'touch "$OUT/.at.end.$NODE"; rm -rf "$scratch"' EXIT

# Returns once both nodes have called it equally often, with the other's argument in $theirs.
barriers=0
barrier() {
    local other=$((1 - NODE)) has_ended
    barriers=$((barriers + 1))
    echo "${1-}" >"$OUT/.at.new.$NODE"
    mv "$OUT/.at.new.$NODE" "$OUT/.at.$barriers.$NODE"
    while :; do
        has_ended=false
        [ ! -e "$OUT/.at.end.$other" ] || has_ended=true
        [ ! -e "$OUT/.at.$barriers.$other" ] || break
        if $has_ended; then echo "the other node ended early" && exit 1; fi
        sleep 0.05
    done
    # shellcheck disable=SC2034 # for the caller
    theirs=$(<"$OUT/.at.$barriers.$other")
}

listens_on_sockets() { listens_on_tcp $(($1 + 1000)); }
listens_on_rdma() { rdma resource show cm_id | grep -q "LISTEN.*:$1 "; }

# In the lab, fixes each cable at a speed in Mbit/s; the last holds for the rest. Traffic at full
# speed leaves a guest's one emulated CPU no time to make connections. Below the limit are four
# classes: 2:1 goes first, 2:2 is the default, 2:3 loses everything, and 2:4 a fifth. Tests cause faults
# with filters, because Soft-RoCE does not survive a packet that is refused while a queue is replaced.
limit_cables() {
    local r speed
    [ -n "${IN_LAB-}" ] || return 0
    for r in "${!rails[@]}"; do
        speed=${*:r+1:1}
        tc -batch - <<END
qdisc add dev eth$r root handle 1: tbf rate ${speed:-${*: -1}}mbit burst 64k limit 4m
qdisc add dev eth$r parent 1: handle 2: prio bands 4 priomap 1 1 1 1 1 1 1 1 1 1 1 1 1 1 1 1
qdisc add dev eth$r parent 2:2 bfifo limit 4m
qdisc add dev eth$r parent 2:3 netem loss 100%
qdisc add dev eth$r parent 2:4 netem loss 20%
END
    done
}

free_cables() {
    local r
    [ -z "${IN_LAB-}" ] || for r in "${!rails[@]}"; do tc qdisc delete dev "eth$r" root; done
}

address_of() { # 4 or 6, netdev
    ip -o "-$1" address show dev "$2" scope global | awk '{sub("/.*", "", $4); print $4; exit}'
}

# Runs a command on a library: the folder of a libdat2.so.2, or "stock". The library that
# $preloaded names, if any, is preloaded.
on() {
    [ -z "${preloaded-}" ] || set -- "$1" env LD_PRELOAD="$preloaded" "${@:2}"
    if [ "$1" = stock ]; then
        env -u LD_LIBRARY_PATH TEST_LIBRARY=stock "${@:2}"
    else
        LD_LIBRARY_PATH=$1 TEST_LIBRARY=datrail "${@:2}"
    fi
}
