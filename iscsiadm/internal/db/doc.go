// Package db reads and writes open-iscsi's database, iscsid.conf and
// initiatorname.iscsi. Files and printed records are those of open-iscsi 2.1.8.
//
// # Layout
//
//	nodes/TARGET/ADDRESS,PORT,TPGT/IFACE  a node record
//	nodes/TARGET/ADDRESS,PORT             a node record whose portal group is unknown
//	ifaces/NAME                           an iface record
//	send_targets/ADDRESS,PORT/st_config   a discovery record, beside links to its nodes
//	static/, fw/, isns/                   links to the nodes of other origins
//
// # Root
//
// open-iscsi fixes its root when it is built, so [Open] goes by what it finds:
// /var/lib/iscsi if that holds a record, else /etc/iscsi if that does. With no
// record in either, it is /var/lib/iscsi if that has a nodes or ifaces
// directory, else /etc/iscsi. The two are never merged. iscsid.conf and
// initiatorname.iscsi are always in /etc/iscsi.
//
// # Changes
//
// Every change happens inside [Store.Change], which locks out this program and
// open-iscsi's. Each record is replaced atomically and is on disk when its
// method returns; a change to several records is not atomic as a whole.
// Readers take no lock unless they meet a record that looks half written.
package db
