# `make compat`. The top-level Makefile includes this file.

# The released commits. Add a line for each release.
RELEASES += 283a8a2

# It must read the toolchain's rustdoc JSON: 0.46 reads formats 55 to 57, and Rust 1.95 writes 57.
SEMVER_VERSION := 0.46.0
SEMVER_ROOT := $(TARGET)/cargo-semver-checks-$(SEMVER_VERSION)
SEMVER_CHECKS ?= $(SEMVER_ROOT)/bin/cargo-semver-checks

.PHONY: compat compat-tools

compat: $(RELEASES:%=compat-programs-%) $(RELEASES:%=compat-api-%)

compat-programs-%:
	$(CARGO) build --workspace --all-targets
	release=$$(tests/compat/build-commit $* debug) && RDS_RELEASE=$$release \
	    $(CARGO) test --workspace --features rds-tests/compat --test compat -- $(COMPAT)

compat-api-%: $(SEMVER_CHECKS)
	release=$$(tests/compat/build-commit $* debug) && \
	    python3 tests/compat/check_api.py $(SEMVER_CHECKS) "$$release"

compat-tools: $(SEMVER_CHECKS)

# Its own debug profile optimises every dependency, which takes far longer than it saves here.
$(SEMVER_ROOT)/bin/cargo-semver-checks:
	env -u CARGO_TARGET_DIR CARGO_INCREMENTAL=0 $(CARGO) install --locked --debug \
	    --config 'profile.dev.package."*".opt-level=0' --config profile.dev.debug=false \
	    --root $(SEMVER_ROOT) --version $(SEMVER_VERSION) cargo-semver-checks
