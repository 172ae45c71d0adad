#!/bin/sh
# Packs the tool $1, built in the directory $2, as a .deb and an .rpm in $DIST. See "make packages".
# With $3, it packs only that other name of the tool, which has a folder in the tool's packaging.
# shellcheck disable=SC2154
set -eu
umask 022
tool=$1 built=$2 other_name=${3:-}
shared=lib/packaging own=$tool/packaging${other_name:+/$other_name} package=rdmastor-${other_name:-$tool} program=$built/$tool
. $shared/defaults.sh
# shellcheck source=/dev/null
. "$own/settings.sh"

fail() {
	echo "$package: $*" >&2
	exit 1
}

case $VERSION in
[!0-9]* | *[!A-Za-z0-9.+~]* | '') fail "VERSION is \"$VERSION\": it must start with a digit, and hold only letters, digits and . + ~" ;;
esac

build_setting() { $GO version -m "$program" | sed -n "s/^[[:space:]]*build[[:space:]]*$1=//p"; }

# Whoever linked with cgo has binutils too.
elf=''
[ -n "$other_name" ] || [ "$(build_setting CGO_ENABLED)" = 0 ] || elf=$(LC_ALL=C readelf --wide --dynamic --version-info "$program")
libraries=$(echo "$elf" | sed -n 's/.*(NEEDED).*\[\(.*\)\]/\1/p')

deb_libraries() {
	for library in $libraries; do
		case $library in
		libc.so.*) echo "libc6 (>= $(echo "$elf" | sed -n 's/.*Name: GLIBC_\([0-9.]\{1,\}\) .*/\1/p' | sort -V | tail -n 1))" ;;
		libresolv.so.* | libpthread.so.* | libdl.so.* | ld-linux*) ;; # also in libc6
		libibverbs.so.1) echo libibverbs1 ;;
		librdmacm.so.1) echo librdmacm1 ;;
		*) fail "no Debian package is known for $library" ;;
		esac
	done
}

# Each library and symbol version, as rpmbuild would name them.
rpm_libraries() {
	bits='(64bit)'
	[ "$(od -An -j4 -N1 -tu1 "$program")" -eq 2 ] || bits=''
	for library in $libraries; do echo "$library${bits:+()$bits}"; done
	echo "$elf" | awk -v bits="$bits" '$4 == "File:" {file = $5} file && $2 == "Name:" {print file "(" $3 ")" bits}'
}

# copyright prints our licence, Go's, and those of every module in the program.
copyright() {
	cat LICENSE
	printf '\n\nThe program includes the Go runtime and standard library:\n\n'
	goroot=$($GO env GOROOT)
	for file in "$goroot/LICENSE" "$goroot/../LICENSE" /usr/share/licenses/golang/LICENSE /usr/share/doc/golang-*-go/copyright ''; do
		[ ! -f "$file" ] || break
	done
	[ -n "$file" ] || fail "$goroot has no LICENSE"
	cat "$file"
	for module in $($GO version -m "$program" | awk '$1 == "dep" && $2 !~ /^rdmastor\// {print $2}'); do
		printf '\n\nThe program includes %s:\n\n' "$($GO list -m "$module")"
		dir=$($GO list -m -f '{{.Dir}}' "$module")
		texts=$(find "$dir" -type f \( -iname 'licen[cs]e*' -o -iname 'copying*' -o -iname 'notice*' -o -name ftl.txt \) ! -name '*.go' | sort)
		[ -n "$texts" ] || fail "$module has no licence file"
		echo "$texts" | while read -r text; do
			iconv -f UTF-8 -t UTF-8 "$text" >/dev/null 2>&1 && encoding=UTF-8 || encoding=ISO-8859-1
			iconv -f $encoding -t UTF-8 "$text"
		done
	done
}

changelog() {
	printf '%s (%s-1) unstable; urgency=medium\n\n  * Built from rdmastor %s.\n\n -- %s  %s\n' \
		"$package" "$VERSION" "$VERSION" "$MAINTAINER" "$(date -u -R -d "@$SOURCE_DATE_EPOCH")"
}

# stage lays out the files of the package in $DESTDIR.
stage() {
	export BINDIR=/usr/bin SBINDIR=/usr/sbin LIBEXECDIR=/usr/libexec/rdmastor MANDIR=/usr/share/man \
		UNITDIR=/usr/lib/systemd/system UDEVDIR=/usr/lib/udev/rules.d BASHDIR=/usr/share/bash-completion/completions
	case $format in
	deb) export LOGIN_UNIT=open-iscsi ZSHDIR=/usr/share/zsh/vendor-completions ;;
	rpm) export LOGIN_UNIT=iscsi ZSHDIR=/usr/share/zsh/site-functions ;;
	esac
	if [ -n "$other_name" ]; then "$own/install.sh"; else $shared/install.sh "$tool" "$built"; fi
	adjust_package "$format"

	# Every package has the pages of sections 5 and 7, and update-alternatives shows one copy.
	install -D -m 644 -t "$DESTDIR/usr/share/$package" "$ROFFDIR"/*.[57]
	find "$DESTDIR$MANDIR" "$DESTDIR/usr/share/$package" -type f -exec gzip -9n {} +
	find "$DESTDIR$MANDIR" -type l | while read -r link; do
		ln -s "$(readlink "$link").gz" "$link.gz"
		rm "$link"
	done

	if [ "$format" = rpm ]; then
		install -D -m 644 "$work/copyright" "$DESTDIR/usr/share/licenses/$package/LICENSE"
		return
	fi
	install -D -m 644 -t "$DESTDIR/usr/share/doc/$package" "$work/copyright"
	changelog | gzip -9n >"$DESTDIR/usr/share/doc/$package/changelog.Debian.gz"
	{
		cat $shared/lintian-overrides
		[ -n "$libraries$other_name" ] || printf '%s\n' '# The program is Go, and links no C library.' 'statically-linked-binary'
		[ ! -e "$own/lintian-overrides" ] || cat "$own/lintian-overrides"
	} | install -D -m 644 /dev/stdin "$DESTDIR/usr/share/lintian/overrides/$package"
}

# diversions prints a function that does the action $1 to each of the stock package's files, spelled out for lintian.
# dpkg tells /sbin from /usr/sbin and /lib from /usr/lib, and Debian's releases differ in which they use.
diversions() {
	printf '\ndivert() {\n'
	for file in $diverted; do
		roots=/usr aside=$file.distrib
		case $file in
		share/man/*) aside=${file%.*.gz}.distrib.${file#*.} ;;
		sbin/* | lib/*) roots='/usr /' ;;
		esac
		for root in $roots; do
			printf '\t%s\n' "dpkg-divert --quiet --package $package $1 --rename --divert ${root%/}/$aside ${root%/}/$file"
		done
	done
	printf '\t:\n}\n'
}

include() { [ ! -e "$1" ] || sed '1{/^# shellcheck/d;}' "$1"; }

# script prints the maintainer script $1: the tool's settings, the shared functions, the tool's hooks, and its own steps.
script() {
	printf '#!/bin/sh\nset -e\n\n'
	printf "%s='%s'\n" package "$package" stock "$stock" enabled "$enabled" stopped "$stopped" disabled "$disabled"
	include $shared/functions.sh
	include "$own/hooks.sh"
	case $1 in
	preinst) diversions --add ;;
	postrm) diversions --remove ;;
	prerm | preun) include $shared/withdraw.sh ;;
	esac
	include "$shared/$format/$1"
}

quote() { printf "'%s'" "$(printf %s "$1" | sed "s/'/''/g")"; }

# list prints the YAML key $1 with the items of $2, which commas or lines separate.
list() {
	printf '%s: [' "$1"
	echo "$2" | tr , '\n' | while read -r item; do
		[ -z "$item" ] || printf '%s, ' "$(quote "$item")"
	done
	echo ']'
}

# Directories are named only if they are ours, since rpm would own them.
contents() {
	echo contents:
	(cd "$DESTDIR" && find . ! -type d -o -name 'rdmastor*') | sort | while read -r path; do
		path=${path#.}
		if [ -L "$DESTDIR$path" ]; then
			entry="type: symlink, src: $(quote "$(readlink "$DESTDIR$path")")"
		elif [ -d "$DESTDIR$path" ]; then
			entry='type: dir'
		else
			entry="src: $(quote "$DESTDIR$path")"
			case $format$path in
			rpm/usr/share/licenses/*) entry="type: license, $entry" ;;
			rpm/usr/share/man/*) entry="type: doc, $entry" ;;
			esac
		fi
		echo "- {dst: $(quote "$path"), $entry}"
	done
}

# scripts writes each NFPM-KEY:SCRIPT, and prints them as a YAML map.
scripts() {
	printf '{'
	for pair; do
		script "${pair#*:}" >"$work/${pair#*:}"
		printf '%s: %s, ' "${pair%:*}" "$(quote "$work/${pair#*:}")"
	done
	printf '}'
}

nfpm_config() {
	cat <<-END
		name: $package
		arch: $(quote "$(build_setting GOARCH)")
		version: $(quote "$VERSION")
		version_schema: none
		release: '1'
		section: admin
		priority: optional
		license: MIT
		maintainer: $(quote "$MAINTAINER")
		disable_globbing: true
		description: |
	END
	printf '%s\n%s\n' "$summary" "$description" | sed 's/^/  /'
	# Without these an adapter is not found, but software iWARP works.
	case $format$libraries in
	deb*libibverbs*) adapters='ibverbs-providers, rdma-core' ;;
	rpm*libibverbs*) adapters=rdma-core ;;
	*) adapters='' ;;
	esac
	linked=$("${format}_libraries")
	if [ "$format" = deb ]; then
		list depends "$linked, $deb_depends"
		list recommends "$adapters, $deb_recommends"
		list provides "$deb_provides"
		echo "scripts: $(scripts preinstall:preinst postinstall:postinst preremove:prerm postremove:postrm)"
	else
		list depends "$linked, /bin/sh, $rpm_depends"
		list recommends "$adapters, $rpm_recommends"
		list provides "$rpm_provides"
		list conflicts "$rpm_conflicts"
		echo "scripts: $(scripts postinstall:post preremove:preun postremove:postun)"
		echo "rpm: {buildhost: localhost, scripts: $(scripts posttrans:posttrans)}"
	fi
	contents
}

work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
copyright >"$work/copyright"
for format in deb rpm; do
	export DESTDIR="$work/$format"
	stage
	nfpm_config >"$work/nfpm.yaml"
	# nfpm would take a link to iserd for a directory, if it found one of that name.
	target=$(realpath "$DIST")
	(cd "$work" && "$NFPM" package --config nfpm.yaml --packager $format --target "$target")
done
