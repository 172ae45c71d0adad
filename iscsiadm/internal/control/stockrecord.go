package control

import (
	"cmp"
	"slices"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"

	"rdmastor/iscsiadm/internal/db"
	"rdmastor/iscsiadm/internal/exit"
)

// A stockLayout says where one release has the parts of its login request that have moved.
// The offsets are those of its headers, compiled for a 64-bit machine. Zero is a part that it lacks.
type stockLayout struct {
	size int
	// These are in the session's part: the scan mode, the CHAP names and secrets, their algorithms, the timeouts and the flag for another session.
	scan, auth, algorithms, timeouts, multiple int
	// These are in the connection's part, and the iface's.
	address, connTimeouts, ifaceName, hardwareAddress int
}

const (
	hardwareAddressSize = 18
	// sizeOf2_0_875 is also that of the releases up to 2.1.0, whose iface has grown into what was padding.
	sizeOf2_0_875 = 16088
)

var stockLayouts = []stockLayout{
	{16080, 0, 336, 0, 1368, 1452, 2228, 3268, 3336, 14488},           // 2.0.874
	{sizeOf2_0_875, 332, 340, 0, 1372, 1460, 2236, 3276, 3344, 14500}, // 2.0.876 to 2.1.0
	{16104, 332, 340, 1372, 1392, 1476, 2252, 3292, 3360, 14516},      // 2.1.1 to 2.1.10
	{16112, 332, 340, 1372, 1392, 1476, 2260, 3300, 3368, 14524},      // 2.1.11
	{16128, 332, 340, 1372, 1392, 1476, 2260, 3316, 3384, 14540},      // after 2.1.11
}

func layoutOf(request []byte) (stockLayout, bool) {
	i := slices.IndexFunc(stockLayouts, func(l stockLayout) bool { return l.size == len(request) })
	if i < 0 {
		return stockLayout{}, false
	}
	l := stockLayouts[i]
	// Where 2.0.875 begins the transport's name, the others have a MAC address's last colon, or nothing.
	if c := request[l.hardwareAddress+hardwareAddressSize-4]; l.size == sizeOf2_0_875 && 'a' <= c && c <= 'z' {
		l.hardwareAddress -= 4
	}
	return l, true
}

// A stockRecord copies the fields of a request into a record, and keeps the first failure.
type stockRecord struct {
	request []byte
	node    *db.Record
	err     error
}

func (r *stockRecord) set(key, value string) { r.err = cmp.Or(r.err, r.node.Set(key, value)) }

// text leaves the default in place of an empty string.
func (r *stockRecord) text(key string, offset, size int) {
	if value := unix.ByteSliceToString(r.request[offset:][:size]); value != "" {
		r.set(key, value)
	}
}

// numbers reads consecutive ints. An empty name skips one.
func (r *stockRecord) numbers(offset int, prefix string, names ...string) {
	for i, name := range names {
		if name != "" {
			r.set(prefix+name, strconv.Itoa(int32At(r.request, offset+4*i)))
		}
	}
}

func (r *stockRecord) choice(key string, offset int, choices ...string) {
	n := int32At(r.request, offset)
	if n < 0 || n >= len(choices) {
		r.set(key, strconv.Itoa(n)) // The record refuses it, and says so.
		return
	}
	r.set(key, choices[n])
}

// parseStockLogin returns the settings that the daemon uses. The caller's database need not be ours.
func parseStockLogin(request []byte) (*db.Record, LoginOptions, error) {
	l, known := layoutOf(request)
	if !known {
		return nil, LoginOptions{}, exit.Errorf(exit.BadRequest, "no known release of open-iscsi has a login request of %d bytes", len(request))
	}
	r := stockRecord{request: request, node: db.New(db.Node)}
	r.text(db.KeyTarget, 32, 255)
	r.numbers(288, "", db.KeyTPGT)
	r.readSession(l)
	r.readConnection(l)
	r.readIface(l)
	if r.err != nil {
		return nil, LoginOptions{}, &exit.Error{Code: exit.Invalid, Err: r.err}
	}
	return r.node, LoginOptions{Multiple: request[l.multiple] != 0}, nil
}

func (r *stockRecord) readSession(l stockLayout) {
	const prefix, secretSize = "node.session.", 256
	r.numbers(308, prefix, "reopen_max", "", "cmds_max", "queue_depth", "initial_login_retry_max")
	// Before 2.0.877 this is always 32, and stock's own daemon pays it no heed.
	if l.size <= sizeOf2_0_875 && int32At(r.request, 308) == 32 {
		r.set(prefix+"reopen_max", "0")
	}
	if l.scan != 0 {
		r.choice(prefix+"scan", l.scan, "manual", "auto")
	}
	for i, suffix := range []string{"", "_in"} {
		name := l.auth + i*(2*secretSize+4) // Each secret is followed by its length.
		r.text(prefix+"auth.username"+suffix, name, secretSize)
		r.text(prefix+"auth.password"+suffix, name+secretSize, secretSize)
	}
	if l.algorithms != 0 {
		var names []string
		for i := range 5 { // The numbers are IANA's.
			names = append(names, map[int]string{5: "MD5", 6: "SHA1", 7: "SHA256", 8: "SHA3-256"}[int32At(r.request, l.algorithms+4*i)])
		}
		r.set(db.KeyCHAPAlgorithms, strings.Join(names, ","))
	}
	r.numbers(l.timeouts, prefix, "timeo.replacement_timeout", "err_timeo.abort_timeout", "", "err_timeo.lu_reset_timeout", "err_timeo.tgt_reset_timeout")
	params := l.timeouts + 20
	r.choice(prefix+"iscsi.InitialR2T", params+12, "No", "Yes")
	r.choice(prefix+"iscsi.ImmediateData", params+16, "No", "Yes")
	r.numbers(params+20, prefix+"iscsi.", "FirstBurstLength", "MaxBurstLength", "DefaultTime2Wait", "DefaultTime2Retain", "", "MaxOutstandingR2T")
	r.choice(prefix+"iscsi.FastAbort", params+48, "No", "Yes")
}

func (r *stockRecord) readConnection(l stockLayout) {
	const prefix = "node.conn[0]."
	r.text(db.KeyAddress, l.address, 1025)
	r.numbers(l.address+1028, prefix, "port", "tcp.window_size")
	r.numbers(l.connTimeouts, prefix+"timeo.", "login_timeout", "logout_timeout", "", "", "noop_out_interval", "noop_out_timeout")
	params := l.connTimeouts + 24
	r.numbers(params, prefix+"iscsi.", "MaxRecvDataSegmentLength", "MaxXmitDataSegmentLength")
	for i, digest := range []string{"HeaderDigest", "DataDigest"} {
		r.choice(prefix+"iscsi."+digest, params+8+4*i, "None", "CRC32C", "CRC32C,None", "None,CRC32C")
	}
}

func (r *stockRecord) readIface(l stockLayout) {
	r.text(db.KeyIfaceName, l.ifaceName, 65)
	r.text(db.KeyNetdev, l.ifaceName+72, 16)
	r.text(db.KeyIPAddress, l.ifaceName+88, 1025)
	r.text(db.KeyHWAddress, l.hardwareAddress, hardwareAddressSize)
	transport := l.hardwareAddress + hardwareAddressSize
	r.text(db.KeyTransport, transport, 16)
	r.text(db.KeyInitiatorName, transport+16+256, 256) // An alias lies between.
}
