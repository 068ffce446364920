# `make install`, `make deb` and `make rpm`. The top-level Makefile includes this file.

PREFIX ?= /usr/local
LIBDIR ?= $(PREFIX)/lib
SYSCONFDIR ?= /etc
DESTDIR ?=
DEB_DIR ?= $(TARGET)/deb
RPM_DIR ?= $(TARGET)/rpm

# Given BINARIES, a folder of programs that are already built, nothing is compiled.
ifndef BINARIES
BINARIES := $(TARGET)/release
install deb rpm: release-binaries
endif

.PHONY: install uninstall deb rpm release-binaries

install uninstall:
	PREFIX='$(PREFIX)' LIBDIR='$(LIBDIR)' SYSCONFDIR='$(SYSCONFDIR)' DESTDIR='$(DESTDIR)' packaging/install $@ '$(BINARIES)'

deb:
	packaging/deb '$(BINARIES)' '$(DEB_DIR)'

rpm:
	packaging/rpm '$(BINARIES)' '$(RPM_DIR)'

# Under sudo there is often no cargo, and a build would leave root's files in the checkout.
release-binaries:
	@if [ -z "$$SUDO_USER" ]; then $(CARGO) build --release --locked; \
	elif [ ! -x '$(BINARIES)/rdsd' ]; then echo 'Run `cargo build --release` first, without sudo.' >&2; exit 1; fi

include bindings/c/c.mk wireshark/wireshark.mk
