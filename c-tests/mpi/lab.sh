# shellcheck shell=bash
# Intel MPI 2018 runs verify.c, for verbs-suite. It sets host names and cuts a rail, so it needs the lab.
# shellcheck disable=SC2154 # the suite's variables
mpi=$dist/intel-mpi

# Followed by an address and a command, runs the command with that address as its host name, because
# Intel MPI needs a name that resolves. The time limit only ends a job that hangs.
# shellcheck disable=SC2016 # for the inner shell
as_host=(unshare --uts sh -c 'echo "$0" >/proc/sys/kernel/hostname && exec timeout -k 10 300 "$@"')

# Runs a job, and checks that every rank used DAPL, on the right adapter and library, and verified its data.
mpi_job() { # library, adapter, ranks, this host's address, arguments of mpiexec
    local log=$scratch/mpi.log library="$1/libdat2\.so[.2]*" status line
    [ "$1" != stock ] || library='\(/usr\)\?/lib/.*/libdat2\.so[.2]*'
    PATH=$mpi/bin:$PATH I_MPI_FABRICS=dapl I_MPI_FALLBACK=0 I_MPI_DEBUG=2 I_MPI_PIN=0 \
        I_MPI_DAPL_PROVIDER=$2 I_MPI_DAPL_UD_PROVIDER=$2 on "$1" "${as_host[@]}" "$4" \
        mpiexec.hydra -genv LD_PRELOAD "$mpi/null-strtok.so" -n "$3" "${@:5}" >"$log" 2>&1
    status=$?
    cat "$log"
    [ $status = 0 ] || { echo "mpiexec ended with status $status" && return 1; }
    for line in "DAPL provider $2${I_MPI_DAPL_UD:+ with IB UD extension}" "dapl data transfer mode" \
        "loaded $library" "rank [0-9]* verified"; do
        [ "$(grep -c "$line\$" "$log")" = "$3" ] || { echo "not every rank printed: $line" && return 1; }
    done
}

in_this_guest() { # library, adapter, ranks
    mpi_job "$@" 127.0.0.1 -bootstrap fork -hosts 127.0.0.1 "$mpi/verify"
}

# `per_guest` ranks in each guest. The launcher's own connections use the second rail, which is not cut.
per_guest=1
across_guests() { # library, adapter, arguments of the program
    mpi_job "$1" "$2" $((2 * per_guest)) "$mpi_host" -bootstrap ssh -bootstrap-exec "$here/mpi/remote-shell" \
        -hosts "$mpi_host,$mpi_peer" -ppn "$per_guest" "$mpi/verify" "${@:3}"
}

# Node 0 runs the check, and node 1 runs what remote-shell leaves for it.
check_across_guests() { # name, command
    barrier
    if [ "$NODE" = 0 ]; then
        check "Intel MPI: $1" "${@:2}"
        touch "$OUT/mpi-ended"
    else
        until rm "$OUT/mpi-ended" 2>/dev/null; do
            if mv "$OUT/mpi-command" "$scratch" 2>/dev/null; then
                "${as_host[@]}" "$mpi_host" bash "$scratch/mpi-command"
            fi
            [ ! -e "$OUT/.at.end.0" ] || break
            sleep 0.1
        done
    fi
}

while_job_runs_await() { # job, command
    until "${@:2}" >/dev/null 2>&1; do
        kill -0 "$1" 2>/dev/null || { echo "the job ended before this held: ${*:2}" && return 1; }
        sleep 0.2
    done
}

mpi_paths_show() { # expression about the paths of this guest's busiest connection
    "$datrail" stat --json --interval 0.05 |
        holds "[.[].connections[].paths] | max_by(.[0] | .bytes_out + .bytes_in) | $1"
}

on_libdat() { "$@" && grep "loaded $ours/libdat\.so\.1" "$scratch/mpi.log"; } # a job

cut_first_rail() { tc filter add dev eth0 parent 2: pref 1 protocol all u32 match u8 0 0 flowid 2:3; }

# MPI_Init connects only some pairs of six ranks. The log shows that the others connect on the second rail.
connects_after_a_cut() { # adapter
    local -x DATRAIL_MULTIPATH=always I_MPI_DYNAMIC_CONNECTION=1 DATRAIL_LOG=info
    local job status per_guest=3
    across_guests "$ours" "$1" wait "$OUT/mpi-cut" &
    job=$!
    while_job_runs_await $job ls "$OUT"/mpi-cut.{0..5} && cut_first_rail
    status=$?
    touch "$OUT/mpi-cut"
    wait $job && grep 'so the connection starts at 198.18.1' "$scratch/mpi.log" && return $status
}

# The program streams until the failover has been seen, and then runs all its stages on the second rail.
survives_a_cut() { # adapter
    local -x DATRAIL_MULTIPATH=always DATRAIL_SCHEDULING=equal
    local job status
    across_guests "$ours" "$1" stream "$scratch/failed-over" &
    job=$!
    while_job_runs_await $job mpi_paths_show 'length == 2 and all(.is_up and .bytes_out + .bytes_in > 4e6)' &&
        cut_first_rail &&
        while_job_runs_await $job mpi_paths_show '.[0] | .rail == "rail0" and (.is_up | not) and .failovers > 0'
    status=$?
    touch "$scratch/failed-over"
    wait $job && return $status
}

has_sent() { [ "$(sent_on "$1")" -gt "$2" ]; } # netdev, bytes
both_carry() {
    "$datrail" stat --json --interval 1 |
        holds '[.[].connections[].paths[] | select(.bytes_out_per_second + .bytes_in_per_second > 1e5)] | length == 2'
}

# Each rail is drained while the program streams. It must then send none of its data, while the
# other sends two of its messages.
survives_drains() { # adapter
    local -x DATRAIL_MULTIPATH=always DATRAIL_SCHEDULING=equal DATRAIL_PATH_TIMEOUT=5s
    local job status=0 r before
    across_guests "$ours" "$1" stream "$scratch/restored" &
    job=$!
    for r in 0 1; do
        while_job_runs_await $job both_carry && "$datrail" drain "rail$r" && before=$(sent_on "rail$r") &&
            while_job_runs_await $job has_sent "rail$((1 - r))" $(($(sent_on "rail$((1 - r))") + 9000000)) &&
            echo "rail$r has sent $(($(sent_on "rail$r") - before)) bytes" && ! has_sent "rail$r" $((before + 20000)) || status=1
        "$datrail" drain --undo "rail$r"
    done
    while_job_runs_await $job both_carry &&
        "$datrail" stat --json --interval 0.05 | holds '.[0].rank == 0 and all(.[].rails[]; .failovers == 0)' || status=1
    touch "$scratch/restored"
    wait $job && return $status
}

has_queue_pairs() { [ "$(rdma resource show qp | grep -c 'type RC')" = "$1" ]; }

# Each of this guest's four ranks is connected to the seven others, with one QP each on a plain connection.
# The path_timeout is long, since a rank that waits for its turn on the one CPU would look like a silent rail.
holds_one_qp_for_each_peer() { # adapter
    local -x DATRAIL_MULTIPATH=always DATRAIL_PATH_TIMEOUT=30000
    local job status per_guest=4
    across_guests "$ours" "$1" small "$OUT/mpi-small" &
    job=$!
    while_job_runs_await $job ls "$OUT"/mpi-small.{0..7} &&
        "$datrail" stat --json --interval 0.05 | holds '[.[].connections[]] | length == 28' &&
        await has_queue_pairs 28
    status=$?
    touch "$OUT/mpi-small"
    wait $job && return $status
}

mpi_part() {
    local mpi_host mpi_peer adapter
    [ -n "${IN_LAB-}" ] || { skip "Intel MPI" "it needs the lab" && return; }
    [ ! -e "$mpi/missing" ] || { skip "Intel MPI" "$(<"$mpi/missing")" && return; }
    [ -e "$mpi/verify" ] || { fail "Intel MPI: run make intel-mpi first" && return; }
    # mpiexec gives every rank node 0's environment, so the file needs the same path in both guests.
    { cat "$DAT_OVERRIDE" && line1 OpenIB-cma cma "${rails[0]} 0"; } >/run/mpi-dat.conf
    local -x DAT_OVERRIDE=/run/mpi-dat.conf
    # Left to itself, Intel MPI keeps no registration cache here, and registers each buffer for each transfer.
    local -x I_MPI_DAPL_TRANSLATION_CACHE=1 I_MPI_DAPL_UD_TRANSLATION_CACHE=1
    mpi_host=$(address_of 4 "${rails[1]}")
    barrier "$mpi_host"
    mpi_peer=$theirs

    local ranks=$((NODE == 0 ? 2 : 8))
    DATRAIL_IA=tcp-lo check "Intel MPI: $ranks ranks on tcp-lo" in_this_guest "$ours" tcp-lo $ranks

    # On RoCE, stock has neither a working ucm provider nor datagrams.
    for adapter in cma scm; do
        check_across_guests "stock on $adapter" across_guests stock $adapter
    done
    for adapter in cma scm ucm; do
        check_across_guests "$adapter" across_guests "$ours" $adapter
    done
    I_MPI_DAPL_TRANSLATION_CACHE=0 check_across_guests "no registration cache" across_guests "$ours" cma
    I_MPI_DAPL_UD=1 check_across_guests "datagrams" across_guests "$ours" ucm
    DATRAIL_MULTIPATH=always check_across_guests "always multipath" across_guests "$ours" cma
    check_across_guests "a line for DAT 1.2" on_libdat across_guests "$ours" OpenIB-cma
    check_across_guests "8 ranks hold one QP for each peer" holds_one_qp_for_each_peer cma

    limit_cables 40
    check_across_guests "each rail is drained and restored" survives_drains cma
    check_across_guests "the first rail is cut" survives_a_cut cma
    barrier
    free_cables
    limit_cables 40
    check_across_guests "the first rail is cut, on DAT 1.2" on_libdat survives_a_cut OpenIB-cma
    barrier
    free_cables
    limit_cables 40
    check_across_guests "the first rail is cut before the first all-to-all" connects_after_a_cut cma
    barrier
    free_cables
}
