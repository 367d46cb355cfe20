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
