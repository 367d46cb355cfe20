# make            builds libdat2.so.2 and libdat.so.1 in target/dist/lib, and target/dist/bin/datrail
# make check      runs the unit, ABI and tcp-lo tests, with no root and no lab
# make test       runs every test
# make test-iwarp runs the API tests and the stock suite on Soft-iWARP, in the lab
# make test-cross builds for arm64 and ppc64le, or for ARCH, and runs the ABI and tcp-lo tests under qemu-user
# make demo       connects two programs and moves data
# make bench      runs bench-tcp and bench-networks, and in the lab bench-verbs and bench-multipath
# make soak       keeps traffic and reconnects going through faults for 20 minutes, in the lab
# make install    honours PREFIX, LIBDIR, INCLUDEDIR, PKGCONFIGDIR and DESTDIR; so does uninstall
# make deb, rpm   build packages in target/dist/packages
# make headers    regenerates the headers in include from the Rust types

PREFIX ?= /usr/local
LIBDIR ?= $(PREFIX)/lib
INCLUDEDIR ?= $(PREFIX)/include
PKGCONFIGDIR ?= $(LIBDIR)/pkgconfig
CARGO ?= cargo
CARGO_TARGET_DIR ?= target
export CARGO_TARGET_DIR

VERSION := $(shell sed -n 's/^version = "\(.*\)"/\1/p' Cargo.toml)
DIST := $(abspath $(CARGO_TARGET_DIR))/dist
BUILT := $(CARGO_TARGET_DIR)$(addprefix /,$(CARGO_BUILD_TARGET))
LIBRARY := $(DIST)/lib/libdat2.so.2
DAT1_LIBRARY := $(DIST)/lib/libdat.so.1
COMMAND := $(DIST)/bin/datrail
MANUAL := $(DIST)/share/man/man1/datrail.1
PACKAGES := $(DIST)/packages
HEADERS := $(shell find include -name '*.h')
HEADER_FOLDERS := dat2 dat dat1-on-dat2/dat
SOURCES := Cargo.toml Cargo.lock build.rs $(HEADERS) $(shell find src spec build cdylib dat1 -type f)

BUILD_PACKAGES := gcc libc6-dev pkg-config libclang-dev libibverbs-dev librdmacm-dev
CHECK_PACKAGES := g++ python3 iproute2 dapl2-utils libdapl-dev
TEST_PACKAGES := $(CHECK_PACKAGES) ethtool jq groff-base nftables python3-pip valgrind
BENCH_PACKAGES := iproute2 nftables libfabric-bin libfabric-dev ucx-utils

.PHONY: all install uninstall deb rpm headers check checked-build check-programs test test-build test-native test-lab \
    test-hosts test-iwarp test-cross cross-programs test-packages test-programs earlier-release intel-mpi \
    demo bench bench-tcp bench-networks bench-verbs bench-multipath soak clean
.DELETE_ON_ERROR:
# Two runs of apt, or of the lab, would get in each other's way.
.NOTPARALLEL:

all: $(LIBRARY) $(COMMAND) $(MANUAL)

# checked-build overrides these two.
PROFILE_FLAGS := --release
PROFILE_FOLDER := release

# This makes DAT1_LIBRARY too.
$(LIBRARY): $(SOURCES)
	@build/need-packages $(BUILD_PACKAGES)
	$(CARGO) build --locked $(PROFILE_FLAGS)
	@install -D $(BUILT)/$(PROFILE_FOLDER)/libdat.so $(DAT1_LIBRARY)
	@ln -sf libdat.so.1 $(@D)/libdat.so
	@install -D $(BUILT)/$(PROFILE_FOLDER)/libdat2.so $@
	@ln -sf libdat2.so.2 $(@D)/libdat2.so

$(COMMAND): $(SOURCES) $(shell find command -type f)
	$(CARGO) build --locked --release --package datrail-command
	@install -D $(BUILT)/release/datrail $@

COMPLETIONS := bash:bash-completion/completions/datrail zsh:zsh/site-functions/_datrail \
    fish:fish/vendor_completions.d/datrail.fish
$(MANUAL): $(COMMAND)
	@rm -rf $(DIST)/share
	@for pair in $(COMPLETIONS); do \
	    file=$(DIST)/share/$${pair#*:}; mkdir -p $${file%/*} && $< completions $${pair%:*} >$$file || exit; \
	done
	@$< manual $(DIST)/share/man

SHARE = $(DESTDIR)$(PREFIX)/share
REFRESH_LOADER = [ -n "$(DESTDIR)" ] || [ "$$(id -u)" != 0 ] || /sbin/ldconfig

# `datrail run` puts share/datrail/lib on the loader's path, so that it brings no other library along.
# dat1-on-dat2 is for dat.pc, and dat1 for builds that name it beside the headers of the prefix.
install: all
	@for pair in "$(DESTDIR)$(LIBDIR)/libdat2.so.2:DATRAIL_0" "$(DESTDIR)$(INCLUDEDIR)/dat2/udat.h:make headers" \
	    "$(DESTDIR)$(LIBDIR)"/libdat.so:DATRAIL_ "$(DESTDIR)$(LIBDIR)"/libdat.so.1:DATRAIL_ \
	    "$(DESTDIR)$(INCLUDEDIR)/dat/udat.h:DATRAIL_"; do \
	    [ ! -e "$${pair%:*}" ] || grep -q "$${pair##*:}" "$${pair%:*}" || \
	        { echo "$${pair%:*} is not datrail's; choose another PREFIX, or use make deb or make rpm" >&2; exit 1; }; \
	done
	install -D -m 755 -t "$(DESTDIR)$(PREFIX)/bin" $(COMMAND)
	install -D -m 755 -t "$(DESTDIR)$(LIBDIR)" $(LIBRARY) $(DAT1_LIBRARY)
	for folder in $(HEADER_FOLDERS); do \
	    install -D -m 644 -t "$(DESTDIR)$(INCLUDEDIR)/$$folder" include/$$folder/*.h || exit; \
	done
	install -D -m 644 -t "$(SHARE)/doc/datrail" README.md LICENSE-*
	install -D -m 644 -t "$(SHARE)/doc/datrail/docs" docs/*.md
	install -d "$(DESTDIR)$(PKGCONFIGDIR)" "$(DESTDIR)$(LIBDIR)/dat1" "$(DESTDIR)$(LIBDIR)/dat1-on-dat2" "$(SHARE)/datrail/lib"
	for file in libdat2.so.2 libdat.so.1; do \
	    ln -sf $$file "$(DESTDIR)$(LIBDIR)/$${file%.*}" && ln -sf $$file "$(SHARE)/datrail/lib/$${file%.*}" && \
	    ln -sfr "$(DESTDIR)$(LIBDIR)/$$file" "$(SHARE)/datrail/lib/$$file" || exit; \
	done
	ln -sf ../libdat.so.1 "$(DESTDIR)$(LIBDIR)/dat1/libdat.so"
	ln -sf ../libdat2.so.2 "$(DESTDIR)$(LIBDIR)/dat1-on-dat2/libdat.so"
	ln -sf ../libdat2.so.2 "$(DESTDIR)$(LIBDIR)/dat1-on-dat2/libdat1-on-dat2.so"
	@for file in $$(find $(DIST)/share -type f -printf '%P '); do \
	    install -D -m 644 $(DIST)/share/$$file "$(SHARE)/$$file" || exit; \
	done
	@for name in dat dat2; do \
	    sed -e "s|@PREFIX@|$$(realpath -ms "$(PREFIX)")|" -e "s|@LIBDIR@|$$(realpath -ms "$(LIBDIR)")|" \
	        -e "s|@INCLUDEDIR@|$$(realpath -ms "$(INCLUDEDIR)")|" -e 's|@VERSION@|$(VERSION)|' \
	        pkgconfig/$$name.pc.in >"$(DESTDIR)$(PKGCONFIGDIR)/$$name.pc" && \
	    chmod 644 "$(DESTDIR)$(PKGCONFIGDIR)/$$name.pc" || exit; \
	done
	$(REFRESH_LOADER)

# Where stock's files stand under the same names, they are not ours to remove.
uninstall:
	@grep -qs DATRAIL_0 "$(DESTDIR)$(LIBDIR)/libdat2.so.2" && [ -e "$(DESTDIR)$(INCLUDEDIR)/dat2/datrail.h" ] || \
	    { echo "datrail is not installed in $(DESTDIR)$(PREFIX); give the variables that make install had" >&2; exit 1; }
	rm -f "$(DESTDIR)$(PREFIX)/bin/datrail" "$(SHARE)"/man/man[17]/datrail*.[17] \
	    $(foreach pair,$(COMPLETIONS),"$(SHARE)/$(lastword $(subst :, ,$(pair)))") \
	    $(foreach file,libdat2.so.2 libdat2.so dat1/libdat.so,"$(DESTDIR)$(LIBDIR)/$(file)") \
	    $(foreach file,libdat.so libdat1-on-dat2.so,"$(DESTDIR)$(LIBDIR)/dat1-on-dat2/$(file)") \
	    $(foreach file,dat.pc dat2.pc,"$(DESTDIR)$(PKGCONFIGDIR)/$(file)") \
	    $(foreach file,$(HEADERS:include/%=%),"$(DESTDIR)$(INCLUDEDIR)/$(file)")
	if grep -qs DATRAIL_ "$(DESTDIR)$(LIBDIR)/libdat.so.1"; then \
	    rm -f "$(DESTDIR)$(LIBDIR)/libdat.so.1" "$(DESTDIR)$(LIBDIR)/libdat.so"; \
	fi
	rm -rf "$(SHARE)/doc/datrail" "$(SHARE)/datrail"
	for folder in "$(DESTDIR)$(LIBDIR)/dat1" "$(DESTDIR)$(LIBDIR)/dat1-on-dat2" \
	    $(foreach folder,$(HEADER_FOLDERS) dat1-on-dat2,"$(DESTDIR)$(INCLUDEDIR)/$(folder)"); do \
	    [ ! -d "$$folder" ] || rmdir --ignore-fail-on-non-empty "$$folder" || exit; \
	done
	$(REFRESH_LOADER)

deb: all
	@build/need-packages dpkg-dev
	@rm -f $(PACKAGES)/*.deb
	packaging/deb $(PACKAGES) $(VERSION)

rpm: all
	@build/need-packages rpm
	@rm -f $(PACKAGES)/*.rpm
	packaging/stage $(PACKAGES)/rpm /usr/lib64
	rpmbuild --quiet -bb packaging/datrail.spec -D 'stage $(PACKAGES)/rpm' -D 'release_version $(VERSION)' \
	    -D '_topdir $(PACKAGES)/rpm/build' -D '_rpmdir $(PACKAGES)' \
	    -D '_build_name_fmt %%{NAME}-%%{VERSION}-%%{RELEASE}.%%{ARCH}.rpm'

headers:
	UPDATE_HEADERS=1 $(CARGO) test --locked --test headers

TEST_CFLAGS := -std=gnu11 -D_GNU_SOURCE -O1 -g -Wall -Wextra -Werror -pthread -Iinclude
TEST_LIBS := -L$(DIST)/lib -ldat2
HARNESS := $(wildcard c-tests/harness/*)
FIXTURE := $(filter-out %/runner.c,$(HARNESS))
DAT1_PROGRAMS := dat1-tests dat1-provider.so dat1-pair-tests dat2-pair-tests
PROGRAMS := api-tests redirected-api-tests pair-tests multipath-tests network-tests tcp-tests release-tests transfer unload \
    scale bench rates lab-rates crowds lab-crowds quarantine instructions dat1-instructions priority bare-verbs \
    slow-firmware.so profiles.so late-flush.so $(DAT1_PROGRAMS)

API_TESTS := $(DIST)/bin/api-tests $(DIST)/bin/redirected-api-tests
$(API_TESTS): $(wildcard c-tests/api/*.[ch]) $(HARNESS)
# Linked against stock, so that it asks for no symbol version of ours. It stands in for parts of libibverbs.
$(API_TESTS): TEST_LIBS := -Wl,--no-as-needed -ldat2 -rdynamic \
    -Wl,--wrap=dat_pz_create,--wrap=dat_pz_free,--wrap=dat_ia_close
$(DIST)/bin/redirected-api-tests: $(DIST)/redirection.o
# Compiled against stock's headers, and not ours.
$(DIST)/redirection.o: c-tests/api/redirect $(HEADERS)
	@mkdir -p $(@D)
	$< include/dat2 $(SYSROOT)/usr/include/dat2 >$(@:.o=.c)
	$(CC) $(filter-out -Iinclude,$(TEST_CFLAGS)) -DDAT_EXTENSIONS -c -o $@ $(@:.o=.c)
$(DIST)/bin/pair-tests: $(wildcard c-tests/pair/*) $(HARNESS)
$(DIST)/bin/multipath-tests: $(wildcard c-tests/multipath/*) c-tests/pair/peer.c c-tests/pair/capture.c $(HARNESS)
$(DIST)/bin/network-tests: $(wildcard c-tests/network/*) \
    $(filter-out %/lab_faults.c %/slow_driver.c %/soak.c,$(wildcard c-tests/multipath/*)) \
    c-tests/pair/peer.c c-tests/pair/capture.c $(HARNESS)
$(DIST)/bin/rates: c-tests/bench/rates.c $(wildcard c-tests/network/hosts.[ch] c-tests/multipath/rails.[ch]) \
    c-tests/pair/peer.c $(FIXTURE)
$(DIST)/bin/lab-rates: c-tests/bench/rates.c $(wildcard c-tests/multipath/rails.[ch]) c-tests/multipath/lab_faults.c \
    c-tests/pair/peer.c $(FIXTURE)
$(DIST)/bin/crowds: c-tests/bench/crowds.c $(wildcard c-tests/network/hosts.[ch] c-tests/multipath/rails.[ch]) \
    $(wildcard c-tests/multipath/crowd.[ch]) c-tests/pair/peer.c $(FIXTURE)
$(DIST)/bin/lab-crowds: c-tests/bench/crowds.c $(wildcard c-tests/multipath/rails.[ch] c-tests/multipath/crowd.[ch]) \
    c-tests/multipath/lab_faults.c c-tests/pair/peer.c $(FIXTURE)
$(DIST)/bin/tcp-tests: $(wildcard c-tests/tcp/*) $(HARNESS)
$(DIST)/bin/release-tests: c-tests/release/transfers.c $(wildcard c-tests/tcp/loopback_rails.[ch] c-tests/pair/peer.[ch]) \
    $(HARNESS)
$(DIST)/bin/dat1-tests: $(addprefix c-tests/dat1/,calls.c registry.c provider.c guards.c guards.h) $(HARNESS)
$(DIST)/bin/dat1-provider.so: c-tests/dat1/provider.c
$(DIST)/bin/dat1-pair-tests $(DIST)/bin/dat2-pair-tests: c-tests/dat1/pair.c c-tests/multipath/lab_faults.c \
    $(wildcard c-tests/tcp/loopback_rails.[ch] c-tests/pair/peer.[ch]) $(HARNESS)
$(DIST)/bin/dat1-%: private TEST_CFLAGS += -DTEST_DAT1
$(DIST)/bin/dat1-tests: TEST_LIBS := -L$(DIST)/lib -ldat
$(DIST)/bin/dat1-provider.so: TEST_LIBS := -shared -fPIC -L$(DIST)/lib -ldat
# The second library is for datrail_query_paths.
$(DIST)/bin/dat1-pair-tests: TEST_LIBS := -L$(DIST)/lib -ldat -ldat2
# Linked against stock, so that it also runs there.
$(DIST)/bin/dat2-pair-tests: TEST_LIBS := -ldat2
$(DIST)/bin/bench: c-tests/bench/bench.c $(FIXTURE)
$(DIST)/bin/instructions $(DIST)/bin/dat1-instructions: c-tests/bench/instructions.c c-tests/bench/counting.h $(FIXTURE)
$(DIST)/bin/dat1-instructions: TEST_LIBS := -L$(DIST)/lib -ldat -rdynamic
$(DIST)/bin/instructions: TEST_LIBS += -rdynamic
$(DIST)/bin/quarantine: c-tests/bench/quarantine.c c-tests/bench/counting.h $(wildcard c-tests/tcp/loopback_rails.[ch]) \
    $(FIXTURE)
$(DIST)/bin/fabric-verbs: c-tests/bench/fabric_verbs.c c-tests/bench/counting.h
$(DIST)/bin/fabric-verbs: TEST_LIBS := -lfabric
$(DIST)/bin/priority: c-tests/bench/priority.c c-tests/pair/peer.c $(FIXTURE)
$(DIST)/bin/scale: c-tests/bench/scale.c c-tests/pair/peer.c $(FIXTURE)
$(DIST)/bin/unload: c-tests/host/unload.c
$(DIST)/bin/unload: TEST_LIBS :=
$(DIST)/bin/bare-verbs: c-tests/bench/bare_verbs.c c-tests/bench/counting.h
$(DIST)/bin/bare-verbs: TEST_LIBS := -libverbs
$(DIST)/bin/slow-firmware.so: c-tests/bench/slow_firmware.c c-tests/harness/real_verbs.h
$(DIST)/bin/profiles.so: $(wildcard c-tests/lab/profiles/*) c-tests/harness/real_verbs.h
$(DIST)/bin/late-flush.so: c-tests/lab/late_flush.c c-tests/harness/real_verbs.h
$(DIST)/bin/%.so: TEST_LIBS := -shared -fPIC
$(DIST)/bin/profiles.so: TEST_LIBS := -shared -fPIC -Wl,--no-as-needed -libverbs -lrdmacm
$(DIST)/bin/transfer: examples/transfer.c
$(DIST)/bin/%: $(HEADERS) | $(LIBRARY)
	@mkdir -p $(@D)
	$(CC) $(TEST_CFLAGS) -Ic-tests/harness -Ic-tests/pair -o $@ $(filter %.c %.o,$^) $(TEST_LIBS)

test-packages:
	@build/need-packages $(TEST_PACKAGES)

test-programs: test-packages all $(addprefix $(DIST)/bin/,$(PROGRAMS))
	c-tests/install-test $(DIST)/installed

# The release that this library must stay compatible with.
RELEASE_COMMIT := 7061f020ca93eb43f3ab938d38483483fdb0d584
RELEASE_DIST := $(abspath $(CARGO_TARGET_DIR))/earlier-releases/$(RELEASE_COMMIT)
# For builds whose speed no test depends on. Link-time optimisation takes minutes.
QUICK_PROFILE := CARGO_PROFILE_RELEASE_LTO=off CARGO_PROFILE_RELEASE_CODEGEN_UNITS=64 \
    CARGO_PROFILE_RELEASE_OPT_LEVEL=1

# A commit never changes, so this has no prerequisites.
$(RELEASE_DIST)/lib/libdat2.so.2:
	env $(QUICK_PROFILE) c-tests/release/build $(RELEASE_COMMIT) $(RELEASE_DIST)

earlier-release: $(RELEASE_DIST)/lib/libdat2.so.2

TIMED := c-tests/timed

# The library with debug assertions, which check the lock order. It has a folder of its own, so that it
# is never installed or packaged. Built along with the unit tests, it shares their dependencies.
CHECK_DIST := $(abspath $(CARGO_TARGET_DIR))/check

checked-build:
	$(TIMED) "build with debug assertions" $(MAKE) DIST=$(CHECK_DIST) \
	    PROFILE_FLAGS='--profile test --lib --tests' PROFILE_FOLDER=debug check-programs

check-programs: $(LIBRARY) $(addprefix $(DIST)/bin/,api-tests tcp-tests pair-tests network-tests $(DAT1_PROGRAMS))

check:
	@build/need-packages $(CHECK_PACKAGES)
	@$(MAKE) checked-build
	CARGO="$(CARGO)" $(TIMED) "all tests" c-tests/quick-suite $(CHECK_DIST)

test: test-native test-lab

test-build:
	$(TIMED) build $(MAKE) test-programs

test-native: test-build checked-build
	$(TIMED) "build of the earlier release" $(MAKE) earlier-release
	$(TIMED) "deb and rpm" $(MAKE) deb rpm
	$(TIMED) "cargo test" $(CARGO) test --locked
	$(TIMED) abi-test c-tests/abi-test $(DIST)
	$(TIMED) tcp-suite c-tests/tcp-suite $(DIST)
	$(TIMED) "tcp-suite with debug assertions" c-tests/tcp-suite $(CHECK_DIST) transport logged_hooks multipath_hooks
	$(TIMED) network-suite c-tests/network-suite $(DIST)
	$(TIMED) release-suite c-tests/release-suite $(DIST) $(RELEASE_DIST)
	$(TIMED) command-suite c-tests/command-suite $(DIST)
	c-tests/fetch-promtool $(DIST)/bin/promtool
	$(TIMED) operator-suite c-tests/operator-suite $(DIST)
	$(TIMED) package-test c-tests/package-test $(DIST)

intel-mpi: test-packages
	c-tests/mpi/prepare $(DIST) $(CC) $(TEST_CFLAGS)

test-lab: test-build intel-mpi
	LAB_TIMEOUT=$${LAB_TIMEOUT:-2400} $(TIMED) lab c-tests/lab/run c-tests/verbs-suite $(DIST)

test-iwarp: test-build
	LAB_DRIVER=siw $(TIMED) "lab on Soft-iWARP" c-tests/lab/run c-tests/iwarp-suite $(DIST)

# Start this on two hosts at once; docs/testing.md says how.
test-hosts: test-programs
	c-tests/verbs-suite $(DIST)

ARCH := arm64 ppc64le
CROSS_DIST := $(abspath $(CARGO_TARGET_DIR))/cross

test-cross:
	@build/need-packages $(CHECK_PACKAGES) qemu-user
	@for arch in $(ARCH); do \
	    $(TIMED) "build for $$arch" c-tests/cross/build $$arch $(CROSS_DIST)/$$arch && \
	    $(TIMED) "tests on $$arch" c-tests/cross/suite $$arch $(CROSS_DIST)/$$arch || exit; \
	done

# c-tests/cross/build makes this, with the other architecture's CC and SYSROOT.
cross-programs: $(LIBRARY) $(COMMAND) \
    $(addprefix $(DIST)/bin/,api-tests redirected-api-tests tcp-tests pair-tests transfer unload $(DAT1_PROGRAMS))

demo: $(LIBRARY) $(DIST)/bin/transfer
	LD_LIBRARY_PATH=$(DIST)/lib $(DIST)/bin/transfer tcp-lo

bench: bench-tcp bench-networks bench-verbs bench-multipath

bench-verbs: test-programs
	@build/need-packages $(BENCH_PACKAGES)
	@$(MAKE) $(DIST)/bin/fabric-verbs
	LAB_TIMEOUT=3600 c-tests/lab/run c-tests/bench/costs $(DIST)

bench-tcp: $(LIBRARY) $(DIST)/bin/bench
	@build/need-packages $(BENCH_PACKAGES)
	c-tests/bench/compare $(DIST)

bench-networks: $(LIBRARY) $(DIST)/bin/rates $(DIST)/bin/crowds
	@build/need-packages $(BENCH_PACKAGES)
	c-tests/bench/networks $(DIST) rates
	c-tests/bench/networks $(DIST) crowds

bench-multipath: test-programs
	LAB_RAILS=4 LAB_TIMEOUT=3600 c-tests/lab/run c-tests/bench/multipath $(DIST)

soak: test-programs
	LAB_TIMEOUT=3600 c-tests/lab/run c-tests/verbs-suite $(DIST) soak

clean:
	$(CARGO) clean
