# shellcheck shell=sh disable=SC2154

systemd_runs() { [ -z "${DPKG_ROOT:-}" ] && [ -d /run/systemd/system ]; }

reload_units() {
	if [ -n "$stopped" ] && systemd_runs; then systemctl daemon-reload || true; fi
}

# Each of our packages has a copy of the pages that they share. A minimal system has no place for them.
offer_pages() {
	[ -d "${DPKG_ROOT:-}/usr/share/man/man7" ] && command -v update-alternatives >/dev/null || return 0
	for page in "${DPKG_ROOT:-}/usr/share/$package"/*.[57].gz; do
		page=${page##*/}
		section=${page%.gz}
		section=/usr/share/man/man${section##*.}
		mkdir -p "${DPKG_ROOT:-}$section" || continue
		update-alternatives --install "$section/$page" "$page" "/usr/share/$package/$page" 50 >/dev/null || true
	done
}

stock_is_installed() {
	[ -n "$stock" ] || return 1
	case $(dpkg-query -W -f '${db:Status-Status}' "$stock" 2>/dev/null) in
	'' | not-installed | config-files) return 1 ;;
	esac
}

# A tool may replace these.
after_install() { :; }
after_stop() { :; }
