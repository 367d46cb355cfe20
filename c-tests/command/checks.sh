# shellcheck shell=bash
# For the tests of the datrail command. The script that sources this sets $datrail.

# Shows the JSON on its input if the jq expression is not true of it.
holds() { # expression
    local json
    json=$(cat)
    # Plain `jq -e` takes no input at all for success.
    jq -en "[inputs] | length == 1 and (.[0] | $1)" <<<"$json" >/dev/null || { echo "$json" && return 1; }
}

# Runs a `datrail doctor` command, and checks that it reports this finding. Its exit status must be 1
# if any finding is a problem, and otherwise 0.
finds() { # level, check, pattern for the text, command
    local report status
    report=$("${@:4}" --json)
    status=$?
    holds "any(.findings[]; .level == \"$1\" and .check == \"$2\" and (.text | test(\"$3\"))
        and (.advice != null) == (.level != \"ok\")) and .ok == ($status == 0)
        and .ok == all(.findings[]; .level != \"problem\")" <<<"$report"
}

busiest_shows() { # process, expression about the paths of its busiest connection
    "${datrail:?}" stat "$1" --json --interval 0.5 | holds ".[0].connections | max_by(.paths[0].bytes_out).paths | $2"
}

fails() { # status, pattern for its message, command
    local output
    output=$("${@:3}" 2>&1)
    local status=$?
    echo "$output"
    [ $status = "$1" ] && grep -qe "$2" <<<"$output"
}

is_silent() { [ -z "$("$@" 2>&1 | tee /dev/stderr)" ]; }

# Runs the client of `datrail check`, and checks its exit status and its report.
check_reports() { # exit status, expression, command
    local report status
    report=$("${@:3}" --json)
    status=$?
    holds ".ok == ($1 == 0) and $status == $1 and ($2)" <<<"$report"
}

# shellcheck disable=SC2034 # for the callers
is_healthy_report='(.rails | length == 2 and all(.is_reachable and .passes_large_packets and .latency_us > 0 and .bytes_per_second > 0))
    and (.failovers | length == 2 and all(.is_exact and .has_returned and .stall_ms > 0) and any(.was_primary))
    and .reports_psn and .verified_bytes > 0 and (.peer.kernel | length > 0)'

# An expression for a report in which only the second rail has a problem.
has_cause() { echo "[.rails[].problem.cause] == [null, \"$1\"] and (.problems | length == 1)"; }
