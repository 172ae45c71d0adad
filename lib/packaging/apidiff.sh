#!/usr/bin/env bash
# Fails if the exported API of lib/verbs or lib/pdu has broken since a release.
# Usage, at the top of the clone: apidiff.sh APIDIFF RELEASE
set -euo pipefail
apidiff=$1 release=$2

if ! git cat-file -e "$release^{commit}" 2>/dev/null; then
	echo "The API was not compared: this copy has no history back to $release." >&2
	exit 0
fi
old=$(mktemp -d)
trap 'rm -rf "$old"' EXIT
git archive "$release" lib | tar -x -C "$old"

export GOWORK=off GOFLAGS="$(go env GOFLAGS) -tags=${TAGS-}"
for module in verbs pdu; do
	(cd "$old/lib/$module" && "$apidiff" -m -w "$old/api" "rdmastor/$module")
	broken=$(cd "lib/$module" && "$apidiff" -m -incompatible "$old/api" "rdmastor/$module" | sed '/^Ignoring internal/d')
	if [[ $broken ]]; then
		printf 'lib/%s breaks programs written for %s:\n%s\n' "$module" "$release" "$broken" >&2
		exit 1
	fi
	echo "lib/$module keeps the API of $release"
done
