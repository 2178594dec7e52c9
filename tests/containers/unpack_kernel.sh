#!/bin/bash
# Put Debian's kernel, without installing it, where the tests under QEMU look for one.
set -euo pipefail
target=${RUNRIG_TEST_KERNEL:-/var/cache/runrig-test-kernel}
compgen -G "$target/boot/vmlinuz-*" >/dev/null && exit

scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
chmod 777 "$scratch"
cd "$scratch"
apt-get -qq update
apt-get -qq download "$(apt-cache depends linux-image-amd64 | awk '/Depends:/ {print $2; exit}')"
mkdir kernel
dpkg-deb --fsys-tarfile ./*.deb | tar -x -C kernel --wildcards './boot/vmlinuz-*' \
    '*/modules.builtin*' '*/modules.order' '*/virtio/*' '*/9p/*' '*/netfs/*' '*/fscache/*'
depmod -b kernel "$(ls kernel/lib/modules)"
mkdir -p "$target"
cp -r kernel/lib kernel/boot "$target"
