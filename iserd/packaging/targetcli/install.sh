#!/bin/sh
# Gives iserd the name targetcli. The Makefile and package.sh set the directories.
# shellcheck disable=SC2154
set -eu
umask 022
mkdir -p "$DESTDIR$BINDIR" "$DESTDIR$MANDIR/man8"
if [ -e "$DESTDIR$BINDIR/targetcli" ] && [ "$(readlink "$DESTDIR$BINDIR/targetcli")" != iserd ]; then
	echo "$DESTDIR$BINDIR/targetcli is another program; remove it first, or use the package rdmastor-targetcli" >&2
	exit 1
fi
ln -sf iserd "$DESTDIR$BINDIR/targetcli"
ln -sf iserd-cli.8 "$DESTDIR$MANDIR/man8/targetcli.8"
