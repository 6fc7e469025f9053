# scripts/package defines the macros, and has the files ready in the build root.

# Pack them as they are, in a form that an old rpm can read.
%global __os_install_post %{nil}
%global _build_id_links none
%global _binary_payload w%{devlease_compression}.gzdio

Name: devlease
Version: %{devlease_version}
Release: %{devlease_release}
Summary: %{devlease_summary}
License: Apache-2.0
Packager: %{devlease_packager}
AutoReqProv: no
Recommends: ca-certificates

%description
%include %{devlease_description}

%post
if [ "$1" -eq 1 ]; then
    /usr/libexec/devlease/after-install first
else
    /usr/libexec/devlease/after-install
fi

%preun
# The number of versions that will be left, which is 1 in an upgrade.
if [ "$1" -eq 0 ]; then
    /usr/libexec/devlease/before-removal
fi

%files
/usr/bin/*
/usr/lib/systemd/system/devlease*
/usr/lib/systemd/system/*.target.wants/*
/usr/lib/udev/rules.d/*
/usr/libexec/devlease
/usr/share/bash-completion/completions/*
/usr/share/devlease
/usr/share/fish/vendor_completions.d/*
/usr/share/zsh/site-functions/*
%doc /usr/share/doc/devlease
%doc /usr/share/man/man1/*
%dir /var/lib/devlease
%dir /var/lib/devlease/ip
