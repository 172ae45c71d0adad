#!/bin/sh
# Prints the version of the clone in the current directory, in a form that dpkg and rpm both accept and sort:
#
#   1.2.0                   at the tag v1.2.0
#   1.2.0~rc1               at the tag v1.2.0-rc1
#   1.2.0+3.g0a3acc5        three commits after a tag
#   0.0.0+212.g0a3acc5      at the 212th commit, with no tag
#   1.2.0+0.g0a3acc5.dirty  with changes that are not committed
set -eu

if ! [ -e .git ] || ! commit=$(git rev-parse --short HEAD 2>/dev/null); then
	echo 0.0.0+unknown
	exit
fi
if tag=$(git describe --tags --abbrev=0 --match 'v[0-9]*' 2>/dev/null); then
	release=$(printf %s "${tag#v}" | sed 's/-/~/; s/[^A-Za-z0-9.~]/./g')
	since=$(git rev-list --count "$tag..HEAD")
else
	release=0.0.0
	since=$(git rev-list --count HEAD)
fi
if [ -n "$(git status --porcelain --untracked-files=no)" ]; then
	echo "$release+$since.g$commit.dirty"
elif [ "$since" != 0 ]; then
	echo "$release+$since.g$commit"
else
	echo "$release"
fi
