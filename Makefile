GO      ?= go
PREFIX  ?= /usr/local
VERSION ?= $(shell lib/packaging/version.sh)
DIST    ?= dist

# Where make install puts things, below DESTDIR.
BINDIR     ?= $(PREFIX)/bin
SBINDIR    ?= $(BINDIR)
LIBEXECDIR ?= $(PREFIX)/libexec/rdmastor
MANDIR     ?= $(PREFIX)/share/man
UNITDIR    ?= $(PREFIX)/lib/systemd/system
UDEVDIR    ?= $(PREFIX)/lib/udev/rules.d
BASHDIR    ?= $(PREFIX)/share/bash-completion/completions
ZSHDIR     ?= $(PREFIX)/share/zsh/site-functions
# The name of the unit that logs in at boot.
LOGIN_UNIT ?= $(if $(wildcard /etc/debian_version),open-iscsi,iscsi)
# With yes, make install also gives iserd the name targetcli.
TARGETCLI ?= no

MAINTAINER ?= $(shell git log -1 --format='%an <%ae>' 2>/dev/null || echo 'The rdmastor authors <root@localhost>')
SOURCE_DATE_EPOCH ?= $(shell git log -1 --format=%ct 2>/dev/null || date +%s)

# Every module of the workspace. Those outside lib/ are the tools.
MODULES := $(shell sed -n 's|^[[:space:]]*\./||p' go.work)
TOOLS   := $(filter-out lib/%,$(MODULES))
MANUALS := $(patsubst man/%.md,$(DIST)/man/%,$(wildcard man/*.md))
SRPDM_NAMES := ibsrpdm srp_daemon run_srp_daemon
# "./..." matches nothing at the root of a workspace.
PACKAGES := $(MODULES:%=./%/...)
UNITS    := $(filter-out ./lib/lab/...,$(PACKAGES))

# Build tools are pinned, and kept outside the clone.
TOOL_CACHE ?= $(or $(XDG_CACHE_HOME),$(HOME)/.cache)/rdmastor
LINT_VERSION   := v2.16.0
MD2MAN_VERSION := v2.0.7
NFPM_VERSION   := v2.49.1
APIDIFF_VERSION := v0.0.0-20261211212107-2c960c75c82f
GOLANGCI_LINT ?= $(TOOL_CACHE)/$(LINT_VERSION)/golangci-lint
MD2MAN        ?= $(TOOL_CACHE)/$(MD2MAN_VERSION)/go-md2man
NFPM          ?= $(TOOL_CACHE)/$(NFPM_VERSION)/nfpm
APIDIFF       ?= $(TOOL_CACHE)/$(APIDIFF_VERSION)/apidiff

# The latest release, whose exported API must keep working.
RELEASE := 81c1b36

# $(shell) does not see variables from make's command line.
GO_ENV := GOARCH='$(GOARCH)' CGO_ENABLED='$(CGO_ENABLED)' $(if $(filter command line,$(origin CC)),CC='$(CC)') $(GO) env
CGO  := $(filter 1,$(shell $(GO_ENV) CGO_ENABLED))
RACE := $(if $(CGO),-race)
# $(call tag,NAME,HEADERS) is NAME if the C compiler finds the headers.
tag = $(if $(CGO),$(shell $(shell $(GO_ENV) CC) -E $(2:%=-include %) -x c /dev/null >/dev/null 2>&1 && echo $(1)))
TAGS ?= $(shell echo $(call tag,rdmacore,infiniband/verbs.h rdma/rdma_cma.h) $(call tag,ceph,rbd/librbd.h) | tr ' ' ,)
LDFLAGS_GO := -X rdmastor/internal/cli.version=$(VERSION)

.PHONY: all providers demo check test test-full test-unit test-lab test-hardware lint bench soak fuzz man install packages clean

all: providers
	$(GO) build -trimpath -buildvcs=false -tags '$(TAGS)' -ldflags '$(LDFLAGS_GO)' -o bin/ $(TOOLS:%=./%)
	ln -sf iscsiadm bin/iscsid
	ln -sf iserd bin/targetcli
	for name in $(SRPDM_NAMES); do ln -sf srpdm bin/$$name; done

providers:
ifeq ($(findstring rdmacore,$(TAGS)),)
	@echo 'Software iWARP only. RDMA adapters need a C compiler, libibverbs-dev and librdmacm-dev.' >&2
endif
ifeq ($(findstring ceph,$(TAGS)),)
	@echo 'No Ceph images. They need a C compiler and librbd-dev.' >&2
endif

demo: all
	@$(GO) run ./lib/lab/demo bin

check: providers
	$(GO) vet -tags '$(TAGS)' $(PACKAGES)
	$(GO) test -tags '$(TAGS)' $(UNITS)

test: test-unit
	@$(MAKE) --no-print-directory test-lab

OLD_KERNEL_TESTS := Attach|RecoveryUnderLoad|TakeoverFromOpenISCSI|LogoutWithTheCablePulled|FailedWriteStaysFailed
test-full:
	@RDMASTOR_TEST_FULL=1 $(MAKE) --no-print-directory test LAB_TIMEOUT=180m
	@RDMASTOR_TEST_FULL=1 $(MAKE) --no-print-directory test-lab KERNEL=5.10 LAB_FLAGS="-run '^Test($(OLD_KERNEL_TESTS))'"

# These tests measure memory, which the race detector distorts, or are not built with it.
WITHOUT_RACE := Allocate|Soak|Simulation
# By default the race detector sleeps for a second whenever a program exits.
test-unit: providers
	$(GO) test -tags '$(TAGS)' $(if $(RACE),-run '$(WITHOUT_RACE)') $(UNITS)
ifneq ($(RACE),)
	GORACE=atexit_sleep_ms=0 $(GO) test -tags '$(TAGS)' $(RACE) $(UNITS)
endif

# Verbose, so that a skip shows its reason. Never cached: the peers are outside Go's view.
# For example, PEERS=host,siw leaves out the tests on rxe, and KERNEL=5.10 boots Debian 11's Linux.
LAB_TIMEOUT ?= 60m
test-lab:
	RDMASTOR_TEST_PEERS='$(PEERS)' RDMASTOR_TEST_KERNEL='$(KERNEL)' $(GO) test -C lib/lab -count=1 -timeout $(LAB_TIMEOUT) -v $(LAB_FLAGS)

# HERE and THERE are the IP addresses of this machine's adapter and another's.
SSH ?= ssh $(THERE)
test-hardware: all
	$(GO) test -c -tags rdmacore -o bin/ ./lib/verbs/rdmacore
	lib/lab/scripts/hardware.sh bin '$(HERE)' '$(THERE)' $(SSH)

lint: providers $(GOLANGCI_LINT) $(APIDIFF)
	$(GOLANGCI_LINT) run --allow-serial-runners --build-tags '$(TAGS)' $(PACKAGES)
	$(GO) vet -tags '$(TAGS)' $(PACKAGES)
	CGO_ENABLED=0 $(GO) vet $(PACKAGES)
	TAGS='$(TAGS)' lib/packaging/apidiff.sh $(APIDIFF) $(RELEASE)
	@set -e; for module in $(MODULES); do \
		echo "building $$module alone"; \
		GOWORK=off $(GO) build -C $$module -tags '$(TAGS)' -o /dev/null ./...; \
		GOWORK=off CGO_ENABLED=0 $(GO) build -C $$module -o /dev/null ./...; \
	done

# For example, BENCH_FLAGS='-rounds 5 -each 10s -only "4 KiB"'.
bench:
	$(GO) test -C lib/lab/bench -v -run '^$$' -bench . -benchtime 1x -timeout 0 $(BENCH_FLAGS)
	$(GO) test -run '^$$' -bench . -benchmem ./iserd/internal/iscsitarget ./lib/internal/server/scsi ./lib/internal/server/statetree
	$(GO) test -C iserd -tags '$(TAGS)' -run '^$$' -bench . -benchtime 1x -timeout 0

# The faults are shared among TCP, iSER and SRP.
SOAK_FAULTS ?= 1000
SOAK_SEED   ?= 1
soak:
	RDMASTOR_SOAK_FAULTS=$(SOAK_FAULTS) RDMASTOR_SOAK_SEED=$(SOAK_SEED) \
		$(GO) test -tags '$(TAGS)' -count=1 -timeout 0 -v -run '^TestSoak$$' ./iserd ./srptd

# FUZZ is a regular expression for "PACKAGE TARGET", such as FUZZ='pdu/|Login'.
FUZZ      ?= .
FUZZTIME  ?= 5m
FUZZ_JOBS ?= $(shell nproc)
fuzz:
	@set -e; listing=$$($(GO) test -tags '$(TAGS)' -list '^Fuzz' $(UNITS)) || { echo "$$listing"; exit 1; }; \
	targets=$$(echo "$$listing" | awk '/^Fuzz/ { names[n++] = $$1 } /^ok/ { while (n) print $$2, names[--n] }' | grep -E -e '$(FUZZ)') || \
		{ echo 'No fuzz target matches FUZZ.' >&2; exit 1; }; \
	echo "$$targets" | xargs -n 2 -P $(FUZZ_JOBS) sh -c ' \
		if log=$$($(GO) test -tags "$(TAGS)" -run "^$$" -fuzz "^$$1$$" -fuzztime $(FUZZTIME) -parallel 1 "$$0" 2>&1); \
		then echo "ok   $$0 $$1: $$(echo "$$log" | grep -o "execs: [0-9]*" | tail -n 1)"; \
		else printf "FAIL %s %s\n%s\n" "$$0" "$$1" "$$log"; exit 1; fi'

man: $(MANUALS)

$(DIST)/man/%: man/%.md lib/packaging/manual.awk | $(MD2MAN)
	@mkdir -p $(@D)
	$(MD2MAN) -in $< -out $@.raw
	@awk -v date=$$(date -u -d @$(SOURCE_DATE_EPOCH) +%F) -f lib/packaging/manual.awk $@.raw >$@
	@rm $@.raw

INSTALL_SETTINGS := DESTDIR BINDIR SBINDIR LIBEXECDIR MANDIR UNITDIR UDEVDIR BASHDIR ZSHDIR LOGIN_UNIT
PACKAGE_SETTINGS := GO NFPM DIST VERSION MAINTAINER SOURCE_DATE_EPOCH
# Spells the named variables for the shell.
settings = ROFFDIR='$(DIST)/man' $(foreach name,$(1),$(name)='$(subst ','\'',$($(name)))')

install: all man
	@set -e; for tool in $(TOOLS); do \
		echo "installing $$tool"; \
		$(call settings,$(INSTALL_SETTINGS)) lib/packaging/install.sh $$tool bin; \
	done
	install -D -m 644 -t '$(DESTDIR)$(MANDIR)/man5' $(filter %.5,$(MANUALS))
	install -D -m 644 -t '$(DESTDIR)$(MANDIR)/man7' $(filter %.7,$(MANUALS))
ifeq ($(TARGETCLI),yes)
	@$(call settings,$(INSTALL_SETTINGS)) iserd/packaging/targetcli/install.sh
endif

# Built apart from bin/, since they may be for another machine.
packages: providers man | $(NFPM)
	$(GO) build -trimpath -buildvcs=false -tags '$(TAGS)' -ldflags '-s -w $(LDFLAGS_GO)' -o $(DIST)/build/ $(TOOLS:%=./%)
	@set -e; for tool in $(TOOLS); do \
		$(call settings,$(PACKAGE_SETTINGS)) lib/packaging/package.sh $$tool $(DIST)/build; \
	done
	@$(call settings,$(PACKAGE_SETTINGS)) lib/packaging/package.sh iserd $(DIST)/build targetcli

clean:
	rm -rf bin dist

$(TOOL_CACHE)/$(LINT_VERSION)/golangci-lint:
	GOARCH= GOBIN='$(@D)' $(GO) install github.com/golangci/golangci-lint/v2/cmd/golangci-lint@$(LINT_VERSION)

$(TOOL_CACHE)/$(MD2MAN_VERSION)/go-md2man:
	GOARCH= GOBIN='$(@D)' $(GO) install github.com/cpuguy83/go-md2man/v2@$(MD2MAN_VERSION)

$(TOOL_CACHE)/$(NFPM_VERSION)/nfpm:
	GOARCH= GOBIN='$(@D)' $(GO) install github.com/goreleaser/nfpm/v2/cmd/nfpm@$(NFPM_VERSION)

$(TOOL_CACHE)/$(APIDIFF_VERSION)/apidiff:
	GOARCH= GOBIN='$(@D)' $(GO) install golang.org/x/exp/cmd/apidiff@$(APIDIFF_VERSION)

.DELETE_ON_ERROR:
