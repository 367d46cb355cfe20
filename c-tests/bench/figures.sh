# shellcheck shell=bash
# Collects repeated measurements, and prints their medians.

names=()
declare -A values

measure() { # name, command that prints a number
    [ -n "${values[$1]+set}" ] || names+=("$1")
    values[$1]+="$("${@:2}") "
}

print_figures() {
    local name
    printf '%-56s %9s %9s %9s\n' "" median lowest highest
    for name in "${names[@]}"; do
        xargs -n 1 <<<"${values[$name]}" | sort -g | awk -v name="$name" '
            {value[NR] = $1}
            END {printf "%-56s %9.2f %9.2f %9.2f\n", name, value[int((NR + 1) / 2)], value[1], value[NR]}'
    done
}
