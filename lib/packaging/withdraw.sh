# shellcheck shell=sh disable=SC2154

withdraw_pages() {
	command -v update-alternatives >/dev/null || return 0
	for page in "${DPKG_ROOT:-}/usr/share/$package"/*.[57].gz; do
		page=${page##*/}
		update-alternatives --remove "$page" "/usr/share/$package/$page" >/dev/null 2>&1 || true
	done
}
