CARGO ?= cargo
TARGET := $(or $(CARGO_TARGET_DIR),$(CURDIR)/target)
VENV := $(TARGET)/venv
# The tests use ip, ss and nft, which Debian keeps off an ordinary user's path.
export PATH := $(PATH):/usr/sbin:/sbin

.PHONY: build demo check test run-tests setup lab lint flow kernels sim sim-plant fuzz

build:
	$(CARGO) build --release

demo: build
	examples/demo $(TARGET)/release

# Installs no system package and boots no guest.
check: lint
	@$(MAKE) --no-print-directory run-tests LAB=off

test:
	@$(MAKE) --no-print-directory setup || \
	    { echo "Set-up is incomplete; running the tests that can do without."; [ "$$CI" != true ]; }
	@$(MAKE) --no-print-directory run-tests LAB=on

# A test that cannot run here is skipped and listed at the end. Under CI=true it fails.
run-tests: export RDS_SKIPPED := $(TARGET)/skipped-tests
run-tests:
	$(CARGO) build --workspace --all-targets
	@rm -f "$(RDS_SKIPPED)"
	$(CARGO) test --workspace --no-fail-fast
	$(CARGO) test -p rds-loom --features models
	@if [ -s "$(RDS_SKIPPED)" ]; then echo "Left out:"; sort -u "$(RDS_SKIPPED)"; \
	elif [ "$(LAB)" != off ]; then echo "Nothing was left out."; fi
	@[ "$(LAB)" != off ] || echo 'The tests that boot guests did not run; `make test` runs them.'

setup:
	@[ -f /etc/debian_version ] || { echo "Packages and the lab are set up on Debian only."; exit 1; }
	tests/apt-install $$(grep -v '^#' .ci/packages)
	tests/lab/prepare
	LAB_KERNEL=7 tests/lab/prepare
	@$(MAKE) --no-print-directory $(VENV)/ready

# The guest for LAB_KERNEL (6.12, 6.1 or 7).
lab:
	tests/lab/prepare

# The flow-control tests at full size, one at a time so that their figures mean something.
flow: export RDS_OUTSTANDING_MIB ?= 1024
flow: export RDS_WINDOWS ?= 3
flow: export RDS_RESTARTS ?= 10
flow: export RDS_RESTART_CLIENTS ?= 1000
flow:
	$(CARGO) build --release --workspace
	$(CARGO) test --release --workspace --test e2e -- flow:: --include-ignored --nocapture --test-threads 1

# `make test` runs these on one kernel, and only a short set on Linux 7.
kernels:
	$(CARGO) build --workspace --all-targets
	for kernel in 6.12 7; do \
	    export LAB_KERNEL=$$kernel && tests/lab/prepare && \
	    CI=true $(CARGO) test --workspace --test lab -- kernel || exit; \
	done

SEEDS ?= 20000

sim:
	RDS_SIM_SEEDS=$(SEEDS) $(CARGO) test --workspace --lib sim::

sim-plant:
	python3 tests/plant_faults.py

FUZZ_SECONDS ?= 600
FUZZ_TARGETS := $(basename $(notdir $(wildcard fuzz/targets/*.rs)))

# One target after another, or all at once with -j. Stable Rust has no sanitizers.
fuzz: $(FUZZ_TARGETS:%=fuzz-%)

fuzz-%:
	@$(CARGO) fuzz --version || { echo "Run: cargo install --locked cargo-fuzz"; exit 1; }
	mkdir -p fuzz/corpus/$*
	$(CARGO) fuzz run --sanitizer none --dev --features targets $* fuzz/corpus/$* $(wildcard fuzz/inputs/$*) -- \
	    -max_total_time=$(FUZZ_SECONDS) -max_len=2048 -len_control=0 -timeout=60

lint: lint-c lint-go lint-lua lint-python
	$(CARGO) fmt --all --check
	$(CARGO) clippy --workspace --all-targets --all-features -- -D warnings
	git grep -lE '^#!.*[/ ](ba)?sh$$' -- ':!*.rs' ':!*.md' | xargs shellcheck

$(VENV)/ready: .ci/requirements.txt
	python3 -m venv $(VENV)
	$(VENV)/bin/pip install --quiet --disable-pip-version-check -r $<
	touch $@

include bench/bench.mk bindings/bindings.mk packaging/packaging.mk tests/compat/compat.mk
