package db

import "slices"

// The tables below list open-iscsi 2.1.8's keys in its order, with its
// defaults. Nothing changes them.

// Limits on text, in bytes: the sizes of open-iscsi's buffers.
const (
	maxValue     = 255
	maxWord      = 79
	maxIfaceName = 64
)

var (
	ifaceBinding = []field{
		text(KeyIfaceName, maxIfaceName).initially(DefaultIface),
		text(KeyNetdev, 15),
		text(KeyIPAddress, maxValue),
		unsigned(keyPrefixLen, 8),
		text(KeyHWAddress, 17),
		text(KeyTransport, 15).initially("tcp"),
		text(KeyInitiatorName, maxValue),
	}
	ifaceLink = []field{
		text("iface.state", maxWord),
		unsigned("iface.vlan_id", 16),
		unsigned("iface.vlan_priority", 8),
		text("iface.vlan_state", maxWord),
		number("iface.iface_num", "0").shownUnsigned(32),
		unsigned("iface.mtu", 16),
		unsigned("iface.port", 16),
	}
	ifaceRoute = []field{
		text(keyBootProto, maxWord),
		text("iface.subnet_mask", maxValue),
		text("iface.gateway", maxValue),
	}
	ifaceIPv4 = []field{
		text("iface.dhcp_alt_client_id_state", maxWord),
		text("iface.dhcp_alt_client_id", maxWord),
		text("iface.dhcp_dns", maxWord),
		text("iface.dhcp_learn_iqn", maxWord),
		text("iface.dhcp_req_vendor_id_state", maxWord),
		text("iface.dhcp_vendor_id_state", maxWord),
		text("iface.dhcp_vendor_id", maxWord),
		text("iface.dhcp_slp_da", maxWord),
		text("iface.fragmentation", maxWord),
		text("iface.gratuitous_arp", maxWord),
		text("iface.incoming_forwarding", maxWord),
		text("iface.tos_state", maxWord),
		unsigned("iface.tos", 8),
		unsigned("iface.ttl", 8),
	}
	ifaceIPv6 = []field{
		text("iface.ipv6_autocfg", maxValue),
		text("iface.linklocal_autocfg", maxValue),
		text("iface.router_autocfg", maxValue),
		text("iface.ipv6_linklocal", maxValue),
		text("iface.ipv6_router", maxValue),
		unsigned("iface.dup_addr_detect_cnt", 8),
		unsigned("iface.flow_label", 32),
		text("iface.gratuitous_neighbor_adv", maxWord),
		unsigned("iface.hop_limit", 8),
		text("iface.mld", maxWord),
		unsigned("iface.nd_reachable_tmo", 32),
		unsigned("iface.nd_rexmit_time", 32),
		unsigned("iface.nd_stale_tmo", 32),
		unsigned("iface.router_adv_link_mtu", 32),
		unsigned("iface.traffic_class", 8),
	}
	ifaceOffload = []field{
		text("iface.delayed_ack", maxWord),
		text("iface.tcp_nagle", maxWord),
		text("iface.tcp_wsf_state", maxWord),
		unsigned("iface.tcp_wsf", 8),
		unsigned("iface.tcp_timer_scale", 8),
		text("iface.tcp_timestamp", maxWord),
		text("iface.redirect", maxWord),
		unsigned("iface.def_task_mgmt_timeout", 16),
		text("iface.header_digest", maxWord),
		text("iface.data_digest", maxWord),
		text("iface.immediate_data", maxWord),
		text("iface.initial_r2t", maxWord),
		text("iface.data_seq_inorder", maxWord),
		text("iface.data_pdu_inorder", maxWord),
		unsigned("iface.erl", 8),
		unsigned("iface.max_receive_data_len", 32),
		unsigned("iface.first_burst_len", 32),
		unsigned("iface.max_outstanding_r2t", 16),
		unsigned("iface.max_burst_len", 32),
		text("iface.chap_auth", maxWord),
		text("iface.bidi_chap", maxWord),
		text("iface.strict_login_compliance", maxWord),
		text("iface.discovery_auth", maxWord),
		text("iface.discovery_logout", maxWord),
	}

	nodeHead = []field{
		text(KeyTarget, maxValue).identifying(),
		number(KeyTPGT, "-1").identifying(),
		choice(KeyStartup, "manual", "automatic", "onboot"),
		yesNo("node.leading_login", "No"),
	}
	nodeTail = slices.Concat([]field{
		text(KeyDiscoveryAddress, maxValue).identifying(),
		number(KeyDiscoveryPort, "0").identifying(),
		choice(KeyDiscoveryType, OriginStatic, OriginSendTargets, OriginISNS, "offload_send_targets", "slp", OriginFirmware).identifying(),
		number("node.session.initial_cmdsn", "0").shownUnsigned(32),
		number("node.session.initial_login_retry_max", "4"),
		number("node.session.xmit_thread_priority", "-20"),
		number("node.session.cmds_max", "128").shownUnsigned(16),
		number("node.session.queue_depth", "32").shownUnsigned(16),
		number("node.session.nr_sessions", "1"),
	}, authFields("node.session.auth."), []field{
		number("node.session.timeo.replacement_timeout", "120"),
		number("node.session.err_timeo.abort_timeout", "15"),
		number("node.session.err_timeo.lu_reset_timeout", "30"),
		number("node.session.err_timeo.tgt_reset_timeout", "30"),
		number("node.session.err_timeo.host_reset_timeout", "60"),
		yesNo("node.session.iscsi.FastAbort", "Yes"),
		yesNo("node.session.iscsi.InitialR2T", "No"),
		yesNo("node.session.iscsi.ImmediateData", "Yes"),
		number("node.session.iscsi.FirstBurstLength", "262144"),
		number("node.session.iscsi.MaxBurstLength", "16776192"),
		number("node.session.iscsi.DefaultTime2Retain", "0"),
		number("node.session.iscsi.DefaultTime2Wait", "2"),
		number("node.session.iscsi.MaxConnections", "1"),
		number("node.session.iscsi.MaxOutstandingR2T", "1"),
		number("node.session.iscsi.ERL", "0"),
		choice("node.session.scan", "auto", "manual"),
		number("node.session.reopen_max", "0"),
		text(KeyAddress, maxValue).identifying(),
		number(KeyPort, "3260").identifying(),
		choice(KeyConnStartup, "manual", "automatic", "onboot"),
		number("node.conn[0].tcp.window_size", "524288"),
		number("node.conn[0].tcp.type_of_service", "0"),
		number("node.conn[0].timeo.logout_timeout", "15"),
		number("node.conn[0].timeo.login_timeout", "30"),
		number("node.conn[0].timeo.auth_timeout", "45"),
		number("node.conn[0].timeo.noop_out_interval", "5"),
		number("node.conn[0].timeo.noop_out_timeout", "5"),
		number("node.conn[0].iscsi.MaxXmitDataSegmentLength", "0"),
		number("node.conn[0].iscsi.MaxRecvDataSegmentLength", "262144"),
		choice("node.conn[0].iscsi.HeaderDigest", "None", "CRC32C", "CRC32C,None", "None,CRC32C"),
		choice("node.conn[0].iscsi.DataDigest", "None", "CRC32C", "CRC32C,None", "None,CRC32C"),
		yesNo("node.conn[0].iscsi.IFMarker", "No"),
		yesNo("node.conn[0].iscsi.OFMarker", "No"),
	})

	discoveryFields = slices.Concat([]field{
		choice(keyDiscoveryStartup, "manual", "automatic"),
		choice("discovery.type", "sendtargets").identifying(),
		text(keySendTargetsAddress, maxValue).identifying(),
		number(keySendTargetsPort, "3260").identifying(),
	}, authFields("discovery.sendtargets.auth."), []field{
		number("discovery.sendtargets.timeo.login_timeout", "15"),
		yesNo("discovery.sendtargets.use_discoveryd", "No"), //nolint:misspell // open-iscsi's key
		number("discovery.sendtargets.discoveryd_poll_inval", "30"),
		number("discovery.sendtargets.reopen_max", "5"),
		number("discovery.sendtargets.timeo.auth_timeout", "45"),
		number("discovery.sendtargets.timeo.active_timeout", "30"),
		number("discovery.sendtargets.iscsi.MaxRecvDataSegmentLength", "32768"),
	})
)

func authFields(prefix string) []field {
	return []field{
		choice(prefix+"authmethod", "None", "CHAP"),
		text(prefix+"username", maxValue),
		text(prefix+"password", maxValue),
		{key: prefix + "password_length", form: formIgnored},
		text(prefix+"username_in", maxValue),
		text(prefix+"password_in", maxValue),
		{key: prefix + "password_in_length", form: formIgnored},
		// Discovery records use the node's key too.
		{key: KeyCHAPAlgorithms, form: formList, initial: "MD5", choices: []string{"MD5", "SHA1", "SHA256", "SHA3-256"}},
	}
}

// A layout is the order of a record's keys, which depends on the address
// family of its iface.
type layout struct{ ipv4, ipv6 []field }

func (l layout) fields(ipv6 bool) []field {
	if ipv6 {
		return l.ipv6
	}
	return l.ipv4
}

// A schema describes one kind of record.
type schema struct {
	stored, shown layout
	byKey         map[string]*field
}

func newSchema(stored, shown layout) *schema {
	s := &schema{stored: stored, shown: shown, byKey: map[string]*field{}}
	for _, f := range slices.Concat(stored.ipv4, stored.ipv6) {
		s.byKey[f.key] = &f
	}
	return s
}

var schemas = map[Kind]*schema{
	Node:      nodeSchema(),
	Iface:     newSchema(ifaceLayout(), ifaceLayout()),
	Discovery: newSchema(layout{ipv4: discoveryFields}, layout{ipv4: discoveryFields}),
}

func ifaceLayout() layout {
	head := slices.Concat(ifaceBinding, ifaceLink)
	head[0] = head[0].identifying()
	return layout{
		ipv4: slices.Concat(head, ifaceRoute, ifaceIPv4, ifaceOffload),
		ipv6: slices.Concat(head, ifaceIPv6, ifaceOffload),
	}
}

// nodeSchema has two orders because open-iscsi writes a node's iface keys in
// one order and prints them in another.
func nodeSchema() *schema {
	pick := func(keys ...string) []field {
		from := slices.Concat(ifaceBinding, ifaceRoute)
		var picked []field
		for _, key := range keys {
			picked = append(picked, from[indexOf(from, key)])
		}
		return picked
	}
	head := slices.Concat(nodeHead, pick(KeyHWAddress, KeyIPAddress, KeyIfaceName, KeyNetdev,
		"iface.gateway", "iface.subnet_mask", keyPrefixLen, KeyTransport, KeyInitiatorName), ifaceLink)
	iface := ifaceLayout()
	return newSchema(layout{
		ipv4: slices.Concat(head, pick(keyBootProto), ifaceIPv4, ifaceOffload, nodeTail),
		ipv6: slices.Concat(head, ifaceIPv6, ifaceOffload, nodeTail),
	}, layout{
		ipv4: slices.Concat(nodeHead, iface.ipv4, nodeTail),
		ipv6: slices.Concat(nodeHead, iface.ipv6, nodeTail),
	})
}
