# Packs what packaging/stage has laid out; `make rpm` defines `stage` and `release_version`.
%global debug_package %{nil}
%global _build_id_links none
%global __os_install_post %{nil}

Name: datrail
Version: %{release_version}
Release: 1%{?dist}
Summary: DAT 2.0 and 1.2 (uDAPL) libraries with multipath, and their command
License: MIT OR Apache-2.0

%description
While it is installed, programs that use libdat2.so.2 or libdat.so.1 get these
libraries. It can stand beside dapl and compat-dapl, and needs no dat.conf.

%package devel
Summary: Headers and pkg-config files for datrail
Requires: datrail = %{version}-%{release}

%description devel
Headers and pkg-config files for DAT 2.0 and DAT 1.2.

%install
mkdir -p %{buildroot}
cp -a %{stage}/runtime/. %{stage}/devel/. %{buildroot}

%post -p /sbin/ldconfig
%postun -p /sbin/ldconfig

%files
/etc/ld.so.conf.d/00-datrail.conf
/usr/bin/datrail
%dir /usr/lib64/datrail
/usr/lib64/datrail/libdat*.so*
%dir /usr/share/datrail
/usr/share/datrail/lib
/usr/share/bash-completion/completions/datrail
/usr/share/fish/vendor_completions.d/datrail.fish
/usr/share/zsh/site-functions/_datrail
%doc /usr/share/doc/datrail
%doc /usr/share/man/man*/datrail*

%files devel
/usr/include/datrail
/usr/lib64/datrail/dat1*
/usr/lib64/pkgconfig/*.pc
/usr/share/datrail/include
