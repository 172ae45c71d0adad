#!/bin/sh
# Installs the tool $1, built in the directory $2, with its links, manuals, completions and units.
# The Makefile and package.sh set the directories.
# shellcheck disable=SC2154
set -eu
umask 022
tool=$1 built=$2
. lib/packaging/defaults.sh
# shellcheck source=/dev/null
. "$tool/packaging/settings.sh"

for dir in "$BINDIR" "$SBINDIR" "$LIBEXECDIR"; do
	case $dir in
	[!/]* | *[\"\'\\%\$\&\|]*)
		printf '%s\n' "cannot install in $dir: a unit needs an absolute path without any of \" ' \\ % \$ & |" >&2
		exit 1
		;;
	esac
done

# Red Hat and Debian know the login at boot by different names. Each is the other's alias.
case $LOGIN_UNIT in
iscsi) login_alias=open-iscsi ;;
*) login_alias=iscsi ;;
esac

# fill TEMPLATE MODE PATH
fill() {
	sed -e "s|@BINDIR@|$BINDIR|g" -e "s|@SBINDIR@|$SBINDIR|g" -e "s|@LIBEXECDIR@|$LIBEXECDIR|g" \
		-e "s|@LOGIN_ALIAS@|$login_alias|g" -e "s|@NAMES@|$tool${links:+ $links}|g" "$1" |
		install -D -m "$2" /dev/stdin "$DESTDIR$3"
}

program=$BINDIR/$tool
[ "$home" = bin ] || program=$SBINDIR/$tool
install -D -m 755 "$built/$tool" "$DESTDIR$program"
for name in $links; do
	mkdir -p "$DESTDIR$SBINDIR"
	ln -sfr "$DESTDIR$program" "$DESTDIR$SBINDIR/$name"
done

for page in $pages; do
	install -D -m 644 "$ROFFDIR/$page" "$DESTDIR$MANDIR/man${page##*.}/$page"
done
for name in $links; do
	case " $pages " in
	*" $name.8 "*) ;;
	*) ln -sf "$tool.8" "$DESTDIR$MANDIR/man8/$name.8" ;;
	esac
done

# With the suffix, no file clashes with one of bash-completion's own.
for name in $tool $links; do
	fill lib/packaging/completion.bash 644 "$BASHDIR/$name.bash"
done
fill lib/packaging/completion.zsh 644 "$ZSHDIR/_rdmastor-$tool"

for file in "$tool"/packaging/*; do
	name=${file##*/}
	case $name in
	login.service) fill "$file" 644 "$UNITDIR/$LOGIN_UNIT.service" ;;
	*.service | *.socket) fill "$file" 644 "$UNITDIR/$name" ;;
	*.rules) fill "$file" 644 "$UDEVDIR/$name" ;;
	*.libexec) fill "$file" 755 "$LIBEXECDIR/${name%.*}" ;;
	esac
done
