# shellcheck shell=bash disable=SC2034 # for the callers
# The names that each tool has for the architecture in $1, and where its sysroot is kept.

case ${1-} in
arm64) debian=arm64 gnu=aarch64-linux-gnu rust=aarch64-unknown-linux-gnu qemu=qemu-aarch64 ;;
ppc64le) debian=ppc64el gnu=powerpc64le-linux-gnu rust=powerpc64le-unknown-linux-gnu qemu=qemu-ppc64le ;;
*)
    echo "The architecture must be arm64 or ppc64le, and not '${1-}'." >&2
    exit 2
    ;;
esac

cache=${XDG_CACHE_HOME:-$HOME/.cache}/datrail-cross
sysroot=$cache/$debian
