# The man pages are compressed already.
%global __brp_compress %{nil}

Name: rds-tools
Version: 1
Release: 1
Summary: A stand-in for Oracle's rds-tools
License: MIT
BuildArch: noarch

%description
Owns the paths that rds-tools does.

%install
cp -r '%{_topdir}/root/usr' '%{buildroot}'

%files
/usr/bin/*
/usr/share/man/*/*
