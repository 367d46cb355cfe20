# shellcheck shell=bash
# For scripts that run on two nodes at once, in the lab or on real hosts. They need:
#   NODE    0 or 1
#   RAILS   this node's netdevs, in the order of the other's
#   OUT     a folder that both nodes can write, empty at the start

: "${NODE:?}" "${RAILS:?}" "${OUT:?}"
# shellcheck source=c-tests/report.sh
. "$(dirname "${BASH_SOURCE[0]}")/report.sh"
# shellcheck disable=SC2034 # for the caller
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

await() { # command
    for _ in $(seq 300); do
        if "$@"; then return; fi
        sleep 0.1
    done
    return 1
}

listens_on_tcp() { ss -Hltn "sport = $1" | grep -q .; }
listens_on_rdma() { rdma resource show cm_id | grep -q "LISTEN.*:$1 "; }

address_of() { # 4 or 6, netdev
    ip -o "-$1" address show dev "$2" scope global | awk '{sub("/.*", "", $4); print $4; exit}'
}

# Runs a command on a library: the folder of a libdat2.so.2, or "stock".
on() {
    if [ "$1" = stock ]; then
        env -u LD_LIBRARY_PATH TEST_LIBRARY=stock "${@:2}"
    else
        LD_LIBRARY_PATH=$1 TEST_LIBRARY=datrail "${@:2}"
    fi
}
