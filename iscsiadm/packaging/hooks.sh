# shellcheck shell=sh

after_install() {
	[ -z "${DPKG_ROOT:-}" ] || return 0
	/usr/libexec/rdmastor/iscsi-service name
	if systemd_runs && systemctl --quiet is-active iscsid.service; then
		echo "The iscsid that was running still has the sessions. To hand them to the new one, which keeps"
		echo "their disks attached: systemctl restart iscsid.service"
	fi
}

after_stop() {
	[ -z "${DPKG_ROOT:-}" ] || return 0
	if systemd_runs; then /usr/libexec/rdmastor/iscsi-service evict; fi
	if [ -n "$(ls /sys/class/iscsi_session 2>/dev/null)" ]; then
		echo "iSCSI sessions stay up, but recover from failures only while an iscsid runs."
	fi
}
