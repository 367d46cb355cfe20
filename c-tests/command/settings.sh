# shellcheck shell=bash
# Settings as people type them, and the command's verdicts on them. It is a part of command-suite.
# shellcheck disable=SC2154 # the suite's variables

has_setting() { # name, value, source, command
    "${@:4}" settings --ia tcp-lo --json |
        holds "any(.settings[]; .name == \"$1\" and .value == \"$2\" and .source == \"$3\")"
}

with_host_file() { # its text for printf, command
    mkdir -p "$scratch/etc"
    # shellcheck disable=SC2059 # for its escapes
    printf "$1" >"$scratch/etc/datrail.conf"
    # shellcheck disable=SC2016 # for the inner shell
    unshare --mount sh -ec 'mount -t overlay none -o "lowerdir=$0:/etc" /etc; exec "$@"' "$scratch/etc" "${@:2}"
}

check "settings: a time with its unit" has_setting path_timeout 5000ms DATRAIL_PATH_TIMEOUT \
    env DATRAIL_PATH_TIMEOUT=5s "$datrail"
check "settings: a line of dat.conf" fails 0 '^rails  *dat.conf  *127.0.0.2$' \
    env DAT_OVERRIDE="$scratch/dat.conf" "$datrail" settings --ia good
if with_host_file '' true 2>/dev/null; then
    saved='\357\273\277# Ours.\r\nMultipath = yes\r\ntos=8'
    check "settings: /etc/datrail.conf" has_setting multipath always /etc/datrail.conf:2 with_host_file "$saved" "$datrail"
    check "settings: a variable overrides that file" has_setting tos 4 DAPL_CM_TOS \
        with_host_file "$saved" env DAPL_CM_TOS=4 "$datrail"
    check "doctor: a wrong line in that file" finds problem settings 'datrail.conf:2: .*tso' \
        with_host_file 'tos=8\ntso=8' "${doctor[@]}"
else
    skip "settings: /etc/datrail.conf" "this user cannot mount an overlay"
fi

check "run names a misspelt setting" fails 0 'DATRAIL_MULTIPTH: there is no' env DATRAIL_MULTIPTH=1 "$datrail" run true
check "run names an unreadable value" fails 0 'path_timeout takes .*"soon"' env DATRAIL_PATH_TIMEOUT=soon "$datrail" run true
check "run names a mistake in dat.conf" fails 0 'for good, .*multipth' env DAT_OVERRIDE="$scratch/dat.conf" "$datrail" run true
check "run is silent about right settings" is_silent env DATRAIL_MULTIPATH=ON DATRAIL_LOG=error "$datrail" run true
check "doctor: a number that is clamped" finds warning settings 'DAPL_ACK_RETRY.* using 7' env DAPL_ACK_RETRY=10 "${doctor[@]}"

two_lines_with_one_name() {
    local -x DAT_OVERRIDE=$scratch/twice.conf
    { line twice libdatrail-tcp.so "absent0 0" && line twice libdatrail-tcp.so "lo 0"; } >"$DAT_OVERRIDE"
    finds warning dat.conf '2 lines are for twice, and number 1 .* absent0' "${doctor[@]}" &&
        "$datrail" list --json | holds 'map(select(.name == "twice")) | length == 1 and .[0].device == "absent0" and .[0].address == null'
}
check "list and doctor: two lines with one name" two_lines_with_one_name

if [ -e /sys/class/infiniband_verbs/uverbs0 ]; then
    skip "doctor: little locked memory and no RDMA" "this host has RDMA"
else
    check "doctor: little locked memory and no RDMA" finds warning locked-memory '32.8 kB .the hard limit is 65.5 kB.*Intel MPI' \
        prlimit --memlock=32768:65536 "${doctor[@]}"
fi

counts_the_dead_lines_of_debians_dat_conf() {
    local -x DAT_OVERRIDE=/etc/dat.conf
    local shown all
    shown=$("$datrail" list) && all=$("$datrail" list --all) || return
    local hidden=$(($(wc -l <<<"$all") - $(wc -l <<<"$shown") + 1))
    echo "$shown"
    [ $hidden -gt 30 ] && grep -q "lacks: $hidden\. " <<<"$shown" && ! grep 'will not open' <<<"$shown" &&
        "$datrail" list --json | holds "length == $(wc -l <<<"$all") - 1"
}
check "list counts the dead lines of Debian's dat.conf" counts_the_dead_lines_of_debians_dat_conf

passes_no_control_character() {
    local -x DAT_OVERRIDE=$scratch/escapes.conf
    line $'"red\e[31m\t"' libdatrail-tcp.so "lo 0" $'x\e[2J=1' >"$DAT_OVERRIDE"
    { "$datrail" list && "${doctor[@]}"; "$datrail" settings && "$datrail" run true; } >"$scratch/shown" 2>&1
    [ "$(grep -cF 'red?[31m?' "$scratch/shown")" -ge 4 ] && ! grep $'\e' "$scratch/shown"
}
check "a name from a file passes no control character" passes_no_control_character

has_rails() { # the setting rails, the rails of tcp-ib0 as JSON
    # shellcheck disable=SC2016 # for the inner shell
    DATRAIL_RAILS=$1 unshare --mount --net sh -ec 'mount -t sysfs none /sys; number=0
        for name in ib0 ib1 ib2 eth0; do
            ip link add name $name type veth peer name peer$number
            ip address add 198.18.$number.1/24 dev $name; ip link set peer$number up; ip link set $name up
            until ip link show $name | grep -q "state UP"; do sleep 0.05; done
            number=$((number + 1))
        done
        exec "$0" list --json' "$datrail" | holds "any(.name == \"tcp-ib0\" and .rails == $2)"
}
if [ -n "${IN_OWN_NETWORK-}" ]; then
    check "rails: a pattern" has_rails 'ib[01]' '["ib0", "ib1"]'
    check "rails: a subnet" has_rails 198.18.2.0/23 '["ib0", "ib2", "eth0"]'
    check "rails: an exclusion" has_rails ^eth0 '["ib0", "ib1", "ib2"]'
    check "rails: all kinds, with spaces" has_rails 'eth0 ib* ^198.18.1.0/24' '["ib0", "eth0", "ib2"]'
    check "rails: an exclusion overrides a name" has_rails 'ib1,eth0,^ib?' '["ib0", "eth0"]'
else
    skip "rails: patterns, subnets and exclusions" "this user cannot make network namespaces"
fi
check "run names a pattern that matches nothing" fails 0 'rail absent\* is left out' "$datrail" run --ia tcp-lo --rails 'absent*' true
