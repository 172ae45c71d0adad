# shellcheck shell=sh disable=SC2034
# See lib/packaging/defaults.sh.
summary='status and checks of RDMA ports'
description="ibstat has the command line and output of infiniband-diags' program of that
name, and adds JSON and checks. The rest of infiniband-diags stays usable."
pages=ibstat.8
home=sbin
stock=infiniband-diags
diverted='sbin/ibstat share/man/man8/ibstat.8.gz'

# rpm has no diversions, and a conflict would cost the rest of infiniband-diags.
adjust_package() {
	[ "$1" = rpm ] || return 0
	mv "$DESTDIR$SBINDIR/ibstat" "$DESTDIR$SBINDIR/rdmastor-ibstat"
	mv "$DESTDIR$MANDIR/man8/ibstat.8" "$DESTDIR$MANDIR/man8/rdmastor-ibstat.8"
	mv "$DESTDIR$BASHDIR/ibstat.bash" "$DESTDIR$BASHDIR/rdmastor-ibstat.bash"
	sed -i 's/ ibstat$/ rdmastor-ibstat/' "$DESTDIR$BASHDIR/rdmastor-ibstat.bash" "$DESTDIR$ZSHDIR/_rdmastor-ibstat"
}
