# shellcheck shell=bash
# What all test scripts source: counting results, timing, and waiting.

passed=0 failed=0 skipped=0

pass() {
    passed=$((passed + 1))
    echo "ok   $1"
}

fail() {
    failed=$((failed + 1))
    echo "FAIL $1"
}

skip() { # name, reason
    skipped=$((skipped + 1))
    echo "skip $1: $2"
}

check() { # name, command
    local output
    if output=$("${@:2}" 2>&1); then
        pass "$1"
    else
        fail "$1"
        tail -n 30 <<<"$output" | sed 's/^/       /'
    fi
}

# Like check, for a command whose output is wanted either way.
check_aloud() { # name, command
    if "${@:2}"; then pass "$1"; else fail "$1"; fi
}

# Runs a C test program, and adds its counts to ours.
tally() { # title, command
    local output status counts='^([0-9]+) passed, ([0-9]+) failed, ([0-9]+) skipped$'
    output=$("${@:2}" 2>&1)
    status=$?
    if [[ ${output##*$'\n'} =~ $counts ]] && [ $((status == 0)) = $((BASH_REMATCH[2] == 0)) ]; then
        passed=$((passed + BASH_REMATCH[1]))
        failed=$((failed + BASH_REMATCH[2]))
        skipped=$((skipped + BASH_REMATCH[3]))
    else
        fail "$1 (exit status $status)"
    fi
    # Stock is noisy, so all but the skips, times and counts is shown only after a failure.
    [ "$status" != 0 ] || output=$(grep -E "^(skip|time) |$counts" <<<"$output")
    grep -v '^ok ' <<<"$output" | sed "\$s|^|$1: |"
}

# The start is kept in the arguments, because the command could overwrite a local variable.
timed() { # name, command
    set -- "$SECONDS" "$@"
    "${@:3}"
    local status=$?
    printf 'time %4d s  %s\n' $((SECONDS - $1)) "$2"
    return $status
}

# A suite's parts are its functions whose names end in _part.
run_parts() { # names, without _part
    local part
    for part; do
        if declare -F "${part}_part" >/dev/null; then
            timed "${0##*/} $part" "${part}_part"
        else
            fail "${0##*/} has no part named $part"
        fi
    done
}

summary() {
    echo "$passed passed, $failed failed, $skipped skipped"
    [ "$failed" = 0 ] && [ "$passed" -gt 0 ]
}

await() { # command
    for _ in $(seq 300); do
        if "$@"; then return; fi
        sleep 0.1
    done
    return 1
}

listens_on_tcp() { ss -Hltn "sport = $1" | grep -q .; }

# shellcheck disable=SC2034 # for the callers
as_nobody=(setpriv --reuid=65534 --regid=65534 --clear-groups)
