# shellcheck shell=bash
# The datrail command on RDMA, for verbs-suite. It adds devices and cuts rails, so it needs the lab.
# shellcheck disable=SC2154 # the suite's variables
# shellcheck source=c-tests/command/checks.sh
. "$here/command/checks.sh"
datrail=$dist/bin/datrail

lists_both_managers_and_writes_a_dat_conf_for_stock() {
    "$datrail" list --json | holds '
        any(.name == "cma" and .transport == "rdma_cm" and .device == "rxe0:1" and .state == "ACTIVE"
            and .gigabits > 0 and .mtu == 4096 and .rails == ["rail0", "rail1"]) and
        any(.name == "ofa-v2-rxe1-1" and .transport == "sockets" and .rails == ["rxe1:1", "rxe0:1"])' &&
        "$datrail" list --dat-conf >"$scratch/written.conf" &&
        DAT_OVERRIDE=$scratch/written.conf dapltest -T L -D ofa-v2-rail1 -m 2 limit_pz | grep 'LimitTest: .*: 2$'
}

# Soft-RoCE takes its rate from the netdev, and virtio lets that be set. The largest number means unknown.
lists_the_fastest_port_first() {
    local status
    ethtool -s eth1 speed 100000 duplex full || return
    DAT_OVERRIDE=/dev/null "$datrail" list --json | holds '.[0].name == "ofa-v2-rail1" and .[1].name == "ofa-v2-rxe1-1"'
    status=$?
    ethtool -s eth1 speed 4294967295 && return $status
}

has_rails_on_both_managers() { # the setting rails, how many rails that gives
    DATRAIL_RAILS=$1 "$datrail" list --json |
        holds "map(select(.name == \"cma\" or .name == \"scm\") | .rails | length) == [$2, $2]"
}

selects_rails() {
    has_rails_on_both_managers 'rxe[1-9]' 2 && has_rails_on_both_managers 198.18.1.0/24 2 &&
        has_rails_on_both_managers ^rail1 1 && has_rails_on_both_managers 'rail*,^rxe1:1' 1
}

# The socket manager needs IPv4, but no line asks for it here.
passes_with_ipv6_only() {
    local r status
    for r in 0 1; do ip address delete "198.18.$r.$((NODE + 1))/24" dev "rail$r"; done
    DAT_OVERRIDE=/dev/null finds ok transfer 'ofa-v2-rail0 has moved' env -u DAPL_SCM_NETDEV "$datrail" doctor &&
        DAT_OVERRIDE=/dev/null env -u DAPL_SCM_NETDEV "$datrail" doctor
    status=$?
    for r in 0 1; do ip address add "198.18.$r.$((NODE + 1))/24" dev "rail$r"; done
    return $status
}

is_healthy() {
    LD_LIBRARY_PATH=$ours "$datrail" doctor --json | holds '.ok and all(.findings[]; .level == "ok") and
        ([.findings[].check | select(. == "failover" or . == "transfer")] | length) == 6'
}

# As in a container that was given rxe1 alone.
with_one_device_file() { # command
    # shellcheck disable=SC2016 # for the inner shell
    unshare --mount sh -ec 'cp -a /dev/infiniband /run/files; mount -t tmpfs none /dev/infiniband
        mv /run/files/uverbs1 /run/files/rdma_cm /dev/infiniband; rm -r /run/files; exec "$@"' - "$@"
}

leaves_out_a_device_without_its_file() {
    with_one_device_file "$datrail" list --json | holds '.[0].name == "cma2" and .[0].rails == ["rail1"] and
        all(.[] | select(.name == "cma" or .name == "scm"); .problem | test("/dev/infiniband/uverbs0 is missing")) and
        any(.name == "ofa-v2-rxe1-1" and .rails == ["rxe1:1"])' &&
        finds warning ports 'uverbs0 is missing' with_one_device_file "$datrail" doctor --ia cma2
}

# In a network of its own, where only a container bridge and IP over InfiniBand have addresses.
the_socket_manager_takes_no_bridge() {
    # shellcheck disable=SC2016 # for the inner shell
    unshare --mount --net sh -ec 'mount -t sysfs none /sys
        ip link add name docker0 type bridge; ip link add name ib0 type veth peer name port0
        ip link set port0 master docker0 up; ip link set ib0 up; ip link set docker0 up
        ip address add 172.17.0.1/16 dev docker0; ip address add 198.18.9.1/24 dev ib0
        until ip link show docker0 | grep -q "state UP"; do sleep 0.1; done
        exec env -u DAPL_SCM_NETDEV "$0" list --json' "$datrail" |
        holds 'any(.name == "scm" and .address == "198.18.9.1")'
}

doctor_on_a_spare_port() {
    local doctor=("$datrail" doctor --ia tcp-lo)
    ip link add spare type veth peer name spare-peer
    ip link set spare-peer up
    ip link set spare addrgenmode none
    rdma link add rxe9 type rxe netdev spare
    check "doctor: a port that is down" finds warning ports 'rxe9:1 is DOWN' "${doctor[@]}"
    ip link set spare up
    await grep -q ACTIVE /sys/class/infiniband/rxe9/ports/1/state
    check "doctor: a port with no address" finds warning ports 'rxe9:1 has no IP address' "${doctor[@]}"
    check "doctor: a GID that the netdev lacks" finds warning gid 'spare lacks that address' "${doctor[@]}"
    ip address add 198.18.1.77/24 dev spare noprefixroute
    check "doctor: rails on one subnet" finds warning subnets 'rail1 and spare share' "${doctor[@]}"
    ip link delete spare
}

doctor_tests() {
    local doctor=("$datrail" doctor --ia cma)
    check "doctor: a healthy host" is_healthy
    check "a device whose file is missing is left out" leaves_out_a_device_without_its_file
    check "the socket manager takes no container bridge" the_socket_manager_takes_no_bridge
    check "doctor: too little locked memory" finds problem locked-memory '65.5 kB' \
        prlimit --memlock=65536 "${doctor[@]}"
    check "doctor: limited locked memory" finds warning locked-memory '1.07 GB' \
        prlimit --memlock=$((1 << 30)) "${doctor[@]}"
    check "doctor: a GID that is not there" finds problem gid 'no GID 99' env DATRAIL_GID_INDEX=99 "${doctor[@]}"
    check "doctor: an adapter that will not open" finds problem transfer 'scm will not open' \
        env DAPL_SCM_NETDEV=absent0 "$datrail" doctor
    check "doctor: a GID that crosses no router" finds warning gid 'no router' env DATRAIL_GID_INDEX=0 "${doctor[@]}"
    check "doctor: a device that cannot fail over" finds warning failover 'cannot tell' \
        as_family irdma on "${ours:?}" "${doctor[@]}"
}

sent_on() { cat "/sys/class/net/$1/statistics/tx_bytes"; }

# The bytes that `datrail stat` reports for a rail must lie between its netdev's counts before and
# after the report, allowing for packet headers and for data that is posted but not yet sent.
agrees_with_the_netdevs() { # process, each netdev's count at its start
    local before report after r
    for r in 0 1; do
        before=$(($(sent_on "rail$r") - ${*:r+2:1}))
        report=$("$datrail" stat "$1" --json --interval 0.05)
        after=$(($(sent_on "rail$r") - ${*:r+2:1}))
        holds ".[0].connections | max_by(.paths[0].bytes_out).paths[$r] |
            .rail == \"rail$r\" and .bytes_out > 0.85 * $before and .bytes_out < $after + 4500000" <<<"$report" || return
    done
}

stat_tests() {
    local run=(env DATRAIL_SCHEDULING=equal "$datrail" run --multipath --ia cma -- dapltest) counts=("$(sent_on rail0)" "$(sent_on rail1)") pid
    limit_cables 40
    if [ "$NODE" = 0 ]; then
        "${run[@]}" -T S -D any >/dev/null 2>&1 &
        pid=$!
        await listens_on_rdma 62000
        barrier
    else
        barrier
        "${run[@]}" -T P -s "$server" -D any -i 100000 -m b -p 4 RW 1048576 1 >/dev/null 2>&1 &
        pid=$!
        check "stat: both rails carry" await busiest_shows $pid 'length == 2 and all(.is_up and .bytes_out > 20e6)'
        check "stat: it agrees with the netdevs" agrees_with_the_netdevs $pid "${counts[@]}"
        tc filter add dev eth1 parent 2: pref 1 protocol all u32 match u8 0 0 flowid 2:3
        check "stat: a rail fails" await busiest_shows $pid '(.[1].is_up | not) and .[1].failovers > 0 and .[0].share == 1'
        tc filter delete dev eth1 parent 2: pref 1
        check "stat: it returns" await busiest_shows $pid '.[1].is_up and .[1].bytes_out_per_second > 0'
    fi
    barrier
    kill -KILL $pid
    wait $pid 2>/dev/null
    barrier
}

bench_compares() {
    if [ "$NODE" = 0 ]; then
        timeout 100 "$datrail" bench &
        await listens_on_rdma 18600
        echo >"$OUT/listening"
        wait $!
    else
        await rm "$OUT/listening"
        "$datrail" bench "$server" --sizes 8,262144 --seconds 0.2 --json |
            holds '.paths == 2 and (.sizes | length) == 2 and all(.sizes[] | .one_rail[], .multipath[]; . > 0)'
    fi
}

# Node 1 is the client of the check, and has this u32 filter drop what it sends on rail 1.
check_with_filter() { # name, exit status, expression, adapter, filter
    if [ "$NODE" = 0 ]; then
        "$datrail" check --ia "$4" >"$scratch/listening" &
        await grep -q Listening "$scratch/listening"
        barrier
        check_aloud "check: $1, the server" wait $!
        rm "$scratch/listening"
    else
        # shellcheck disable=SC2086 # the filter's words
        [ -z "${5-}" ] || tc filter add dev eth1 parent 2: pref 1 protocol $5 flowid 2:3
        barrier
        DATRAIL_DEMOTION_LIMIT=300 check "check: $1" check_reports "$2" "$3" "$datrail" check --ia "$4" --timeout 3 "$server"
        [ -z "${5-}" ] || tc filter delete dev eth1 parent 2: pref 1
    fi
    barrier
}

check_tests() {
    local versions='all(.host, .peer | .rails[]; (.device | test("^rxe[01]:1$")) and has("firmware") and has("driver_version"))'
    check_with_filter "healthy rails" 0 "$is_healthy_report and $versions" cma
    check_with_filter "healthy rails, on the socket manager" 0 "$is_healthy_report" scm
    check_with_filter "a dead rail" 1 "$(has_cause dead)" cma "ip u32 match u8 0 0"
    check_with_filter "a rail that drops large packets" 1 "$(has_cause drops_large_packets)" cma "ip u32 match u16 0x1000 0x1000 at 2"
    check_with_filter "a firewall" 1 "$(has_cause firewall)" cma "ip u32 match ip protocol 17 0xff match ip dport 4791 0xffff"
}

command_part() {
    [ -n "${IN_LAB-}" ] || { skip "the command" "it needs the lab" && return; }
    barrier
    if [ "$NODE" = 0 ]; then
        check "list" lists_both_managers_and_writes_a_dat_conf_for_stock
        check "list: the fastest port comes first" lists_the_fastest_port_first
        check "list: rails by pattern, subnet and exclusion" selects_rails
        check "doctor: a host with IPv6 only" passes_with_ipv6_only
        doctor_on_a_spare_port
    else
        doctor_tests
    fi
    barrier
    stat_tests
    check "bench" bench_compares
    barrier
    check_tests
    free_cables
}
