# `cargo xtask package` defines the version, the tree of files, and the directory of the scripts that both packages share.
%global debug_package %{nil}
%global _build_id_links none
%global __os_install_post %{nil}
%define script() %(sed 1d %{scripts}/%1)

Name: quanty
Version: %{quanty_version}
Release: 1
Summary: Change a Kubernetes node in place, and put it back
License: Apache-2.0
Requires: systemd
Requires: dbus
Recommends: ca-certificates

%description
A systemd service that carries out changes to its own node, records each step
in a journal, and can undo them while everything else on the node is broken.

%install
cp -a %{tree}/usr %{buildroot}
mv %{buildroot}/usr/share/zsh/vendor-completions %{buildroot}/usr/share/zsh/site-functions

%pre
set -- upgrade
%{script prerm}

%post
if [ "$1" = 1 ]; then set -- configure; else set -- configure earlier; fi
%{script postinst}

%preun
[ "$1" = 0 ] || exit 0
set -- remove
%{script prerm}

%postun
%{script postrm}

%files
/usr/bin/quanty*
/usr/lib/systemd/system/quanty*
/usr/lib/sysusers.d/quanty.conf
/usr/share/bash-completion/completions/quantyctl
/usr/share/fish/vendor_completions.d/quantyctl.fish
/usr/share/zsh/site-functions/_quantyctl
%doc /usr/share/man/man1/quanty*
%doc /usr/share/doc/quanty
