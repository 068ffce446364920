# packaging/rpm builds this from programs that are already compiled. The scriptlets spell out what
# systemd's RPM macros do, because Debian's rpmbuild does not have those.

%global debug_package %{nil}
%global _build_id_links none
# short-links expects gzip, and Debian 12's brp-compress compresses nothing.
%global __brp_compress %{nil}
# Only those who build against the C library need it.
%global __requires_exclude ^/usr/bin/pkg-config$
%global short_links /usr/libexec/rdsd/short-links

Name: rdsd
Version: %{rdsd_version}
Release: %{rdsd_release}%{?dist}
Summary: Reliable Datagram Sockets (RDS) as a daemon
License: MIT
Requires: coreutils
Requires(post,preun): coreutils, systemd
Requires(postun): coreutils, systemd, util-linux
# Loaded at run time, and only for RDMA.
Suggests: libibverbs, librdmacm, libibumad

%description
rdsd speaks the Linux kernel's RDS protocol over TCP, InfiniBand and RoCE, and
runs AF_RDS programs unmodified through a preload library. It also runs over
iWARP. The package includes rdsd-info, rdsd-ping, rds-ctl, rds-bench and
rds-fabric. Without rds-tools, the first two are also rds-info and rds-ping.
It also has the C library, librdsd, with its header, and a Wireshark dissector.

%install
DESTDIR='%{buildroot}' PREFIX=/usr SYSCONFDIR=/etc LIBDIR=%{_libdir} UNITDIR=/usr/lib/systemd/system \
    LICENSE_FILE=/usr/share/licenses/rdsd/LICENSE SHORT_NAMES=links "$RDSD_INSTALL" install "$RDSD_BINARIES"
gzip -9n '%{buildroot}'/usr/share/man/*/*

# packaging/install chooses the files. rpmbuild fails if one matches no line here.
%files
%defattr(-,root,root)
%dir /etc/rdsd
%config(noreplace) /etc/rdsd/rdsd.toml
/usr/bin/*
/usr/include/rdsd.h
%{_libdir}/librds*
%{_libdir}/pkgconfig/rdsd.pc
%{_libdir}/wireshark
/usr/lib/systemd/system/*
/usr/lib/sysusers.d/*
/usr/libexec/rdsd
/usr/share/bash-completion
/usr/share/fish
/usr/share/gocode
/usr/share/zsh
/usr/share/man/man*/*
%doc /usr/share/doc/rdsd
%license /usr/share/licenses/rdsd

# $1 is how many versions of the package there will be afterwards: 0 on removal.
%post
%{short_links} update
systemd-sysusers rdsd.conf || :
if [ "$1" -eq 1 ]; then
    systemctl --no-reload preset rdsd.socket rdsd.service || :
fi
if [ -d /run/systemd/system ]; then
    systemctl daemon-reload || :
fi

%preun
if [ "$1" -eq 0 ]; then
    %{short_links} remove
    systemctl --no-reload disable rdsd.socket rdsd.service || :
    if [ -d /run/systemd/system ]; then
        systemctl stop rdsd.socket rdsd.service || :
    fi
fi

%postun
[ -d /run/systemd/system ] || exit 0
if [ "$1" -eq 0 ]; then
    # Applications may still have the state mapped.
    umount --lazy /run/rdsd 2>/dev/null || :
    rm -rf /run/rdsd
    systemctl daemon-reload || :
else
    # Only the service restarts. The socket and the state stay, so applications lose nothing.
    systemctl try-restart rdsd.service || :
fi

%triggerin -- rds-tools
%{short_links} update

%triggerpostun -- rds-tools
%{short_links} update
