# Installs the Debian packages named as arguments, and leaves none of their services running or enabled.
export DEBIAN_FRONTEND=noninteractive
install=(apt-get install -y -qq --no-install-recommends -o DPkg::Lock::Timeout=300)

apt-get update -qq || echo "some package lists could not be refreshed" >&2
"${install[@]}" --download-only "$@"

# With an empty /run the packages find no systemd to ask, and what they start
# themselves has no network and ends with the PID namespace.
unshare --mount --net --pid --fork --mount-proc sh -ec '
	mount -t tmpfs tmpfs /run
	mkdir /run/lock
	dpkg --configure --pending || true # finishes an interrupted run
	exec "$@"' - "${install[@]}" --no-download "$@"

if command -v systemctl >/dev/null; then
	dpkg -L "$@" | sed -nE 's#.*/systemd/system/([^/@]+\.(service|socket))$#\1#p' | xargs -r systemctl --root=/ disable
fi
