# make            builds target/dist/lib/libdat2.so.2
# make test       runs every test
# make demo       connects two programs and moves data
# make bench      runs bench-tcp, and in the lab bench-verbs and bench-multipath
# make soak       keeps traffic going through 200 faults, in the lab
# make install    honours PREFIX, LIBDIR and DESTDIR
# make headers    regenerates include/dat2 from the Rust types

PREFIX ?= /usr/local
LIBDIR ?= $(PREFIX)/lib
CARGO ?= cargo
CARGO_TARGET_DIR ?= target
export CARGO_TARGET_DIR

VERSION := $(shell sed -n 's/^version = "\(.*\)"/\1/p' Cargo.toml)
DIST := $(abspath $(CARGO_TARGET_DIR))/dist
LIBRARY := $(DIST)/lib/libdat2.so.2
ARCHIVE := $(CARGO_TARGET_DIR)/release/libdatrail.a
SOURCES := Cargo.toml Cargo.lock build.rs $(shell find src build -type f)
HEADERS := $(wildcard include/dat2/*.h)

BUILD_PACKAGES := gcc libc6-dev pkg-config libclang-dev libibverbs-dev librdmacm-dev
TEST_PACKAGES := g++ python3 iproute2 valgrind dapl2-utils libdapl-dev
BENCH_PACKAGES := iproute2 libfabric-bin ucx-utils

.PHONY: all install headers test test-native test-lab test-hosts test-packages test-programs demo \
    bench bench-tcp bench-verbs bench-multipath soak clean
.DELETE_ON_ERROR:
# Two runs of apt, or of the lab, would get in each other's way.
.NOTPARALLEL:

all: $(LIBRARY)

$(ARCHIVE): $(SOURCES)
	@build/need-packages $(BUILD_PACKAGES)
	$(CARGO) rustc --locked --release --lib --crate-type staticlib
	@touch $@

# rustc cannot give its exports a symbol version, so the C compiler does the last link.
# The library's thread may outlive a dlclose, hence nodelete.
$(LIBRARY): $(ARCHIVE)
	@mkdir -p $(@D)
	@$(CC) -shared -o $@ $(LDFLAGS) \
	    $$(sed -n 's/^ *\(dat[a-z_]*\);$$/-Wl,-u,\1/p' build/libdat2.map) $< \
	    -Wl,-soname,libdat2.so.2,--version-script=build/libdat2.map,--no-undefined-version \
	    -Wl,--gc-sections,-z,nodelete,-z,defs,-z,relro,-z,now,-Bsymbolic \
	    $$(pkg-config --libs libibverbs librdmacm) -pthread -ldl -lm
	@ln -sf libdat2.so.2 $(@D)/libdat2.so

# libdat.so is kept off the loader's path, where binaries for DAT 1.2 would find it.
install: $(LIBRARY)
	install -d "$(DESTDIR)$(LIBDIR)"/pkgconfig "$(DESTDIR)$(LIBDIR)"/dat1 \
	    "$(DESTDIR)$(PREFIX)"/include/dat2 "$(DESTDIR)$(PREFIX)"/include/dat
	install -m 755 $(LIBRARY) "$(DESTDIR)$(LIBDIR)"
	ln -sf libdat2.so.2 "$(DESTDIR)$(LIBDIR)/libdat2.so"
	ln -sf ../libdat2.so.2 "$(DESTDIR)$(LIBDIR)/dat1/libdat.so"
	install -m 644 $(HEADERS) "$(DESTDIR)$(PREFIX)/include/dat2"
	install -m 644 include/dat/udat.h "$(DESTDIR)$(PREFIX)/include/dat"
	for name in dat dat2; do \
	    sed -e "s|@PREFIX@|$$(realpath -ms "$(PREFIX)")|" -e "s|@LIBDIR@|$$(realpath -ms "$(LIBDIR)")|" \
	        -e 's|@VERSION@|$(VERSION)|' pkgconfig/$$name.pc.in >"$(DESTDIR)$(LIBDIR)/pkgconfig/$$name.pc" && \
	    chmod 644 "$(DESTDIR)$(LIBDIR)/pkgconfig/$$name.pc" || exit; \
	done

headers:
	UPDATE_HEADERS=1 $(CARGO) test --locked --test headers

TEST_CFLAGS := -std=gnu11 -D_GNU_SOURCE -O1 -g -Wall -Wextra -Werror -pthread -Iinclude
TEST_LIBS := -L$(DIST)/lib -ldat2
HARNESS := $(wildcard c-tests/harness/*)
FIXTURE := $(filter-out %/runner.c,$(HARNESS))
PROGRAMS := api-tests pair-tests multipath-tests tcp-tests transfer \
    bench instructions priority bare-verbs slow-firmware.so

$(DIST)/bin/api-tests: $(wildcard c-tests/api/*.c) $(HARNESS)
# Linked against stock, so that it asks for no symbol version of ours. It stands in for parts of libibverbs.
$(DIST)/bin/api-tests: TEST_LIBS := -ldat2 -rdynamic
$(DIST)/bin/pair-tests: $(wildcard c-tests/pair/*) $(HARNESS)
$(DIST)/bin/multipath-tests: $(wildcard c-tests/multipath/*) c-tests/pair/peer.c c-tests/pair/capture.c $(HARNESS)
$(DIST)/bin/tcp-tests: $(wildcard c-tests/tcp/*) $(HARNESS)
$(DIST)/bin/bench: c-tests/bench/bench.c $(FIXTURE)
$(DIST)/bin/instructions: c-tests/bench/instructions.c c-tests/bench/counting.h $(FIXTURE)
$(DIST)/bin/priority: c-tests/bench/priority.c c-tests/pair/peer.c $(FIXTURE)
$(DIST)/bin/bare-verbs: c-tests/bench/bare_verbs.c c-tests/bench/counting.h
$(DIST)/bin/bare-verbs: TEST_LIBS := -libverbs
$(DIST)/bin/slow-firmware.so: c-tests/bench/slow_firmware.c c-tests/harness/real_verbs.h
$(DIST)/bin/slow-firmware.so: TEST_LIBS := -shared -fPIC
$(DIST)/bin/transfer: examples/transfer.c
$(DIST)/bin/%: $(HEADERS) | $(LIBRARY)
	@mkdir -p $(@D)
	$(CC) $(TEST_CFLAGS) -Ic-tests/harness -Ic-tests/pair -o $@ $(filter %.c,$^) $(TEST_LIBS)

test-packages:
	@build/need-packages $(TEST_PACKAGES)

test-programs: test-packages $(LIBRARY) $(addprefix $(DIST)/bin/,$(PROGRAMS))
	c-tests/install-test $(DIST)/installed

test: test-native test-lab

test-native: test-programs
	$(CARGO) test --locked
	c-tests/abi-test $(DIST)
	c-tests/tcp-suite $(DIST)

test-lab: test-programs
	c-tests/lab/run c-tests/verbs-suite $(DIST)

# Start this on two hosts at once; docs/testing.md says how.
test-hosts: test-programs
	c-tests/verbs-suite $(DIST)

demo: $(LIBRARY) $(DIST)/bin/transfer
	LD_LIBRARY_PATH=$(DIST)/lib $(DIST)/bin/transfer tcp-lo

bench: bench-tcp bench-verbs bench-multipath

bench-verbs: test-programs
	LAB_TIMEOUT=3600 c-tests/lab/run c-tests/bench/costs $(DIST)

bench-tcp: $(LIBRARY) $(DIST)/bin/bench
	@build/need-packages $(BENCH_PACKAGES)
	c-tests/bench/compare $(DIST)

bench-multipath: test-programs
	LAB_RAILS=4 c-tests/lab/run c-tests/bench/multipath $(DIST)

soak: test-programs
	LAB_TIMEOUT=3600 c-tests/lab/run c-tests/verbs-suite $(DIST) soak

clean:
	$(CARGO) clean
