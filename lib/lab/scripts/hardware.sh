#!/usr/bin/env bash
# Tests the adapters of two machines; see rdmastor(7). It writes only to temporary files.
# Usage: hardware.sh BIN HERE THERE SSH...
# BIN has iserd, iscsiadm and rdmacore.test. SSH runs its last argument in a shell on the other machine.
set -euo pipefail
bin=$1 here=$2 there=$3
ssh=("${@:4}")
if [[ -z $here || -z $there ]]; then
	echo "Give the IP addresses of both adapters: make test-hardware HERE=192.0.2.1 THERE=192.0.2.2" >&2
	exit 2
fi
seconds=${SECONDS_EACH:-10} size=${LOAD_BYTES:-$((256 << 20))}

remote() { "${ssh[@]}" "$(printf '%q ' "$@")"; }
step() { printf '\n== %s\n' "$*"; }
fail() { echo "FAILED: $*" >&2 && exit 1; }

near=$(mktemp -d) far='' iserd=''
finish() {
	[[ -z $iserd ]] || { kill "$iserd" && wait "$iserd"; } || true
	[[ -z $far ]] || remote rm -rf "$far" </dev/null
	rm -rf "$near"
}
trap finish EXIT
far=$(remote mktemp -d </dev/null)
tar -C "$bin" -ch iscsiadm rdmacore.test | remote tar -C "$far" -x

step "The conformance suite on $here"
RDMASTOR_TEST_RDMA_ADDR=$here "$bin/rdmacore.test" -test.run '^TestConformance$'
step "The conformance suite on $there"
remote env RDMASTOR_TEST_RDMA_ADDR="$there" "$far/rdmacore.test" -test.run '^TestConformance$' </dev/null

name=iqn.2026-01.test.rdmastor:hardware-$RANDOM$RANDOM
[[ $here != *:* ]] || here=[$here]
truncate -s "$size" "$near/disk" "$near/wanted"
"$bin/iserd" --state-dir "$near/state" --data-dir "$near/data" --rdma verbs --listen "$here:0" \
	--name "$name" --allow "$there" --page-cache "$near/disk" &
iserd=$!
until grep -qsx running "$near/state/state"; do
	kill -0 "$iserd" 2>/dev/null || fail "iserd did not start"
	sleep 0.1
done
url=iser://$(head -n 1 "$near/state/portals")/$name/0
io() { remote "$far/iscsiadm" -m io --rdma verbs --tos "${TOS:-0}" --initiator-name "$name-host" "$url" "$@"; }

step "Writing from $there, and comparing on $here"
for length in "$size" $((256 * 1024 + 512)) 8704 8192 4096 512; do
	head -c "$length" /dev/urandom >"$near/data.new"
	dd if="$near/data.new" of="$near/wanted" bs=1M conv=notrunc status=none
	io -o write <"$near/data.new"
	cmp "$near/wanted" "$near/disk" || fail "the disk differs after a write of $length bytes"
done
step "Reading on $there, and comparing"
io -o read </dev/null | cmp - "$near/wanted" || fail "what was read differs from the disk"

step "Speed"
io -o bench --rw randread --bs 4K --depth 32 --time "${seconds}s" </dev/null
io -o bench --rw write --bs 1M --depth 8 --time "${seconds}s" --destroy-data </dev/null
[[ ! -s $near/state/last_errors ]] || fail "iserd reports: $(<"$near/state/last_errors")"
step "PASSED"
