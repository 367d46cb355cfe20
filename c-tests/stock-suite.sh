# shellcheck shell=bash
# 29 runs of Debian's unmodified uDAPL programs between two nodes. Source node.sh first.
#
#   stock_suite IA SERVER_ADDRESS SERVER_LIBRARY CLIENT_LIBRARY [CASE...]
#
# These programs often exit with 0 when they fail, so a case also needs its closing line.

# shellcheck disable=SC2034 # for the caller
transactions=(send mixed threads polled reserved-sp)

stock_suite() {
    local ia=$1 server=$2 library=$3 wanted=" ${*:5} " title object
    title="${3/\/*/ours} to ${4/\/*/ours} on $ia${DATRAIL_MULTIPATH:+, multipath}${PROFILE:+, as $PROFILE}"
    [ "$NODE" = 0 ] || library=$4
    if [ "$library" != stock ] && ! on "$library" ldd "$(command -v dtest)" | grep -qF "$library"; then
        fail "$title: no libdat2.so.2 is loaded from $library"
    fi

    local listens=listens_on_rdma
    [[ $ia != tcp-* ]] || listens=listens_on_tcp
    [[ $ia != [su]cm ]] || listens=listens_on_sockets
    # A run that takes less than a clock tick has no statistics.
    local finished='Stats|completed successfully'
    local side='listens_on_tcp 15828' small=(-b 4096 -B 10)
    pair dtest "$side" PASSED dtest "${small[@]}"
    pair dtest-poll "$side" PASSED dtest "${small[@]}" -p
    pair dtest-cno "$side" PASSED dtest "${small[@]}" -c
    pair dtest-large "$side" PASSED dtest -b 1048576 -B 2 -w
    pair dtest-suppress "$side" PASSED dtest -b 64 -B 100 -S 25 -w -u
    pair dtest-pingpong "$side" PASSED dtest -b 4096 -B 20 -W -D
    # Stock's socket manager can report one connection's end before another's start, which dtestcm
    # does not survive.
    local connections=50
    [[ $ia != [su]cm || $3 != stock ]] || connections=1
    pair dtestcm "$side" 'Test Complete' dtestcm -c "$connections" -w
    if [ "${LAB_DRIVER-}" != siw ]; then
        pair dtestx "$side" PASSED dtestx
    elif begin_case dtestx; then
        skip "$title: dtestx" "iWARP has neither immediate data nor atomics"
    fi
    pair dtestsrq "$listens 45248" 'Test Complete' dtestsrq -c 1 -B 8
    if [[ $wanted == *-ud* ]]; then
        # Each side connects to the other, and -s undoes -c.
        barrier "$(address_of 4 "${rails[0]:?}")"
        pair dtestx-ud "$side" 'UD test PASSED' dtestx -u -c -h "${theirs:?}"
        pair dtestcm-ud "$side" 'Test Complete' dtestcm -u -c 50 -w
    fi
    dapl send "$finished" -T T -i 50 -V client SR 4096 3 server SR 4096 3
    dapl mixed "$finished" -T T -i 20 -V client SR 256 server RW 4096 2 server SR 256 client SR 256 \
        server RR 4096 server SR 256
    dapl threads "$finished" -T T -i 10 -t 3 -w 3 -V client SR 8192 3 server SR 8192 3
    dapl polled "$finished" -T T -i 20 -P client RW 4096 1 server RW 2048 4 server RR 1024 1 \
        client RR 2048 1 client SR 1024 3 -f server SR 256 3 -f
    dapl reserved-sp "$finished" -T T -i 10 -r client SR 256 server SR 256
    dapl write-bw Statistics -T P -i 50 -p 16 -m b RW 65536 2
    dapl read-bw Statistics -T P -i 50 -p 4 -m b RR 32768 1
    for object in ia pz evd ep psp lmr rpost; do limit "limit_$object" 8; done
    for object in hwconn:4 endpoint:3 pz:3 mem:5 connmgt:2 queryinfo:17; do
        functional "${object%:*}" "${object#*:}"
    done
}

begin_case() {
    [ "$wanted" = "  " ] || [[ $wanted == *" $1 "* ]] || return 1
    log=${scratch:?}/case.log
    : >"$log"
}

logged() {
    [[ $library != stock || -z ${IN_LAB-} ]] || set -- env LD_PRELOAD="${dist:?}/bin/late-flush.so" "$@"
    on "$library" timeout -k 2 "${CASE_TIMEOUT:-60}" "$@" >>"$log" 2>&1
}

judge() { # case, exit status, closing line
    if [ "$2" = 0 ] && grep -qE "$3" "$log" && ! grep -qE 'FAILED|Error|no version information' "$log"; then
        pass "$title: $1"
    else
        fail "$title: $1 (exit status $2)"
        tail -n 8 "$log" | sed 's/^/       /'
        cp "$log" "$OUT/${title// /-}.$1.$NODE.log"
    fi
    barrier
}

pair() { # case, test that the server is ready, closing line, program and its options
    begin_case "$1" || return 0
    if [ "$NODE" = 0 ]; then
        logged "${@:4}" -P "$ia" -s &
        # shellcheck disable=SC2086 # a command and its argument
        await $2
        barrier
        wait $!
    else
        barrier
        logged "${@:4}" -P "$ia" -h "$server"
    fi
    judge "$1" $? "$3"
}

dapl() { # case, the client's closing line, the client's options
    begin_case "$1" || return 0
    local status
    if [ "$NODE" = 0 ]; then
        logged dapltest -T S -D "$ia" &
        await "$listens" 62000
        barrier
        wait $!
        judge "$1" $? Exiting
    else
        barrier
        logged dapltest "${@:3:2}" -s "$server" -D "$ia" "${@:5}"
        status=$?
        logged dapltest -T Q -s "$server" -D "$ia"
        judge "$1" $status "$2"
    fi
}

limit() { # case, count
    begin_case "$1" || return 0
    local status
    # The nodes take turns: on one host they would ask for the same ports.
    [ "$NODE" = 0 ] || barrier
    logged dapltest -T L -D "$ia" -w 2 -m "$2" "$1"
    status=$?
    [ "$NODE" = 1 ] || barrier
    judge "$1" $status "LimitTest: .*: $2\$"
}

# dapltest has no code for an eighteenth case of queryinfo, and calls that one UNSUPP.
functional() { # case, how many of its cases pass
    begin_case "$1" || return 0
    local status
    [ "$NODE" = 0 ] || barrier
    logged dapltest -T F -D "$ia" -s "$server" -f "$1"
    status=$?
    [ "$NODE" = 1 ] || barrier
    grep Result: "$log" | sort | uniq -c >"$log.counts" && mv "$log.counts" "$log"
    ! grep -q FAIL "$log" || status=1
    judge "$1" $status " $2 Result: PASS"
}
