# shellcheck shell=bash disable=SC2154 # the caller sets dist, ours and scratch
# Instruction counts, for the benchmark that prints them and the test that limits them.

# Prints a line for each stretch that the program counts: its name and then, for one operation, all
# instructions outside main, those inside the library that is measured, and the locked ones.
count() { # library, program and its arguments
    local file=$scratch/callgrind
    rm -f "$file"
    on "$1" valgrind --quiet --tool=callgrind --instr-atstart=no --combine-dumps=yes --collect-bus=yes \
        --compress-strings=no --callgrind-out-file="$file" "$dist/bin/$2" "${@:3}" >&2 || echo "$2 has failed" >&2
    awk '
        /^desc: Trigger:/ {name = $NF}
        /^ob=/ {is_library = /libdat|libdapl|libfabric/}
        /^fn=/ {is_main = $0 == "fn=main"}
        /^calls=/ {getline; next}
        /^[-+*0-9]/ && !is_main {all += $2; locked += $3; if (is_library) own += $2}
        /^totals:/ {
            if (name != "termination") printf "%s %.0f %.0f %.1f\n", name, all / 64, own / 64, locked / 64
            all = own = locked = 0
        }' "$file"
}

# Heartbeats go by the clock, which would charge them to whatever the emulation slows most.
count_on_two_paths() {
    DATRAIL_MULTIPATH=always DATRAIL_EXTRA_PATHS=eager DATRAIL_SCHEDULING=equal DATRAIL_PATH_TIMEOUT=3600000 \
        TEST_SECOND_IA=${TEST_SECOND_IA:-ofa-v2-rail1} count "$ours" instructions
}

check_counts() { # title, what count has printed, NAME=LIMIT...
    local limit own
    for limit in "${@:3}"; do
        own=$(awk -v name="${limit%=*}" '$1 == name {print $3}' <<<"$2")
        check "instructions on $1, ${limit%=*}: ${own:-none}, at most ${limit#*=}" \
            test "${own:-0}" -gt 0 -a "${own:-0}" -le "${limit#*=}"
    done
}
