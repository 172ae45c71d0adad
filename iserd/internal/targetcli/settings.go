package targetcli

import (
	"cmp"
	"maps"
	"slices"
	"strconv"
	"strings"

	"rdmastor/internal/server/saveconfig"
)

// A group is what get and set work on.
type group struct {
	name string
	// defaults has a NAME=VALUE for each setting, with a bar or a space between them.
	// One whose default is a number takes only numbers, and so with true and false.
	defaults string
	// stored returns the object that has the settings, whose keys there start with prefix.
	stored func(create bool) *value
	prefix string
	// put replaces the usual way to store a setting, which is typed like its default.
	put func(name string, setting *value) error
	// effective has the settings whose value in effect may differ from the stored one.
	effective map[string]func() int64
	// afterSet, unless nil, runs after each setting is stored.
	afterSet func()
}

// These are the settings of the kernel's target, and the limits that only we have.
const (
	limitDefaults = "max_iops=0 max_bytes_per_sec=0"
	storeDefaults = "alua_support=1 block_size=512 emulate_3pc=1 emulate_caw=1 emulate_dpo=1 emulate_fua_read=1 emulate_fua_write=1 " +
		"emulate_model_alias=0 emulate_pr=1 emulate_rest_reord=0 emulate_rsoc=1 emulate_tas=1 " +
		"emulate_ua_intlck_ctrl=0 enforce_pr_isids=1 force_pr_aptpl=0 max_unmap_block_desc_count=0 max_unmap_lba_count=0 " +
		"max_write_same_len=0 optimal_sectors=0 pgr_support=1 pi_prot_format=0 pi_prot_type=0 pi_prot_verify=0 queue_depth=0 submit_type=0 " +
		"unmap_granularity=0 unmap_granularity_alignment=0 unmap_zeroes_data=0 " + limitDefaults
	tpgDefaults = "authentication=1 cache_dynamic_acls=0 default_cmdsn_depth=64 default_erl=0 demo_mode_discovery=1 " +
		"demo_mode_write_protect=1 fabric_prot_type=0 generate_node_acls=0 login_keys_workaround=1 login_timeout=15 netif_timeout=2 " +
		"prod_mode_write_protect=0 t10_pi=0 tpg_enabled_sendtargets=1"
	srpDefaults = "srp_max_rdma_size=65536 srp_max_rsp_size=256 srp_sq_size=4096 use_srq=0"
	aclDefaults = "authentication=-1 dataout_timeout=3 dataout_timeout_retries=5 default_erl=0 nopin_response_timeout=30 nopin_timeout=15 " +
		"random_datain_pdu_offsets=0 random_datain_seq_offsets=0 random_r2t_offsets=0 " + limitDefaults
	parameterDefaults = "AuthMethod=CHAP,None|DataDigest=CRC32C,None|DataPDUInOrder=Yes|DataSequenceInOrder=Yes|DefaultTime2Retain=20|" +
		"DefaultTime2Wait=2|ErrorRecoveryLevel=0|FirstBurstLength=65536|HeaderDigest=CRC32C,None|IFMarkInt=Reject|IFMarker=No|" +
		"ImmediateData=Yes|InitialR2T=Yes|MaxBurstLength=262144|MaxConnections=1|MaxOutstandingR2T=1|MaxRecvDataSegmentLength=8192|" +
		"MaxXmitDataSegmentLength=262144|OFMarkInt=Reject|OFMarker=No|TargetAlias=LIO Target"
	authDefaults = "userid= password= second_password= mutual_userid= mutual_password="
)

func (g group) settings() map[string]string {
	settings := map[string]string{}
	for setting := range strings.SplitSeq(g.defaults, choose(strings.Contains(g.defaults, "|"), "|", " ")) {
		name, fallback, _ := strings.Cut(setting, "=")
		settings[name] = fallback
	}
	return settings
}

func (g group) names() []string { return slices.Sorted(maps.Keys(g.settings())) }

func (g group) get(name string) string {
	if getEffective := g.effective[name]; getEffective != nil {
		return strconv.FormatInt(getEffective(), 10)
	}
	if setting := g.stored(false).Get(g.key(name)); setting != nil {
		if name == "preferred" {
			return choose(setting.IsSet(false), "1", "0")
		}
		return setting.Text()
	}
	return g.settings()[name]
}

func (g group) key(name string) string {
	return g.prefix + choose(name == "enable", "enable_auth", name)
}

func itself(item *value) func(bool) *value { return func(bool) *value { return item } }

func section(item *value, key string) func(bool) *value {
	return func(create bool) *value {
		if create {
			return item.Section(key)
		}
		return item.Get(key)
	}
}

func attributeGroup(item *value, defaults string) group {
	return group{name: "attribute", defaults: defaults, stored: section(item, "attributes"), put: func(name string, setting *value) error {
		isFlag := strings.HasPrefix(name, "emulate_") && name != "emulate_ua_intlck_ctrl" || name == "is_nonrot" || name == "force_pr_aptpl"
		isLimit := strings.Contains(limitDefaults, name+"=")
		if n := setting.Int(); isFlag && n > 1 || n < 0 && name != "authentication" {
			return refuse("Give "+choose(isFlag, "0 or 1.", "a number that is not negative."), "Cannot set attribute %s: [Errno 22] Invalid argument", name)
		} else if isLimit && n == 0 {
			setting = nil // The kernel's target complains of these keys.
		}
		item.Section("attributes").Set(name, setting)
		return nil
	}}
}

func authGroup(name, prefix, defaults string, stored func(bool) *value) group {
	g := group{name: name, defaults: defaults, stored: stored, prefix: prefix}
	g.put = func(name string, setting *value) error {
		switch text := setting.Text(); {
		case name == "enable":
			setting = saveconfig.Bool(text != "0")
		case text == "NULL":
			return refuse("To unset it, give nothing after the equals sign.", "'NULL' is not a permitted value")
		case len(text) > 255:
			return refuse("", "Value longer than maximum length of 255")
		case text == "":
			setting = nil
		}
		stored(true).Set(g.key(name), setting)
		return nil
	}
	return g
}

func (c *call) groupsOf(n *node) []group { return append([]group{c.prefs.group()}, n.groups...) }

// group returns nil, after listing the groups, if none is named.
func (c *call) group(n *node, name string) (*group, error) {
	var names []string
	for _, g := range c.groupsOf(n) {
		if names = append(names, g.name); g.name == name {
			return &g, nil
		}
	}
	if name != "" {
		return nil, refuse("The groups here are: "+strings.Join(names, " "), "Unknown configuration group: %s", name)
	}
	c.heading("AVAILABLE CONFIGURATION GROUPS")
	c.say("%s", strings.Join(names, " "))
	return nil, nil
}

func (c *call) heading(text string) {
	c.say("%s", text)
	c.say("%s", strings.Repeat("=", len(text)))
}

func (c *call) get(n *node, args arguments) error {
	g, err := c.group(n, args.text("group"))
	if g == nil {
		return err
	} else if len(args.moreNamed) > 0 {
		return refuse("Use set to change it.", "Unexpected keyword parameter '%s'.", args.moreNamed[0].name)
	}
	names, format := args.moreValues, "%s=%s "
	if len(names) == 0 {
		c.heading(strings.ToUpper(g.name) + " CONFIG GROUP")
		names, format = g.names(), "%s=%s"
	}
	c.Values = map[string]string{}
	for _, name := range names {
		if _, known := g.settings()[name]; !known {
			return refuse("List them with: get "+g.name, "No parameter '%s' in group '%s'.", name, g.name)
		}
		c.Values[name] = g.get(name)
		c.say(format, name, c.Values[name])
		c.notices = len(c.Output)
	}
	return nil
}

func (c *call) set(n *node, args arguments) error {
	if len(args.moreValues) > 0 {
		return refuse("Write each as NAME=VALUE.", wrongCount, 1+len(args.moreValues), "at most", 1)
	} else if len(args.moreNamed) == 0 {
		return c.get(n, args)
	}
	g, err := c.group(n, args.text("group"))
	if g == nil {
		return cmp.Or(err, refuse("Name the group first, as in: set attribute NAME=VALUE", "Missing required parameter group"))
	}
	for _, p := range args.moreNamed {
		fallback, known := g.settings()[p.name]
		if !known {
			return refuse("List them with: get "+g.name, "Unknown parameter %s in group '%s'.", p.name, g.name)
		}
		setting, err := typedLike(fallback, p.value)
		if err != nil {
			return refuse("", "Not setting %s! %v", p.name, err)
		}
		if g.put == nil {
			g.stored(true).Set(g.key(p.name), setting)
		} else if err := g.put(p.name, setting); err != nil {
			return err
		}
		if g.afterSet != nil {
			g.afterSet()
		}
		c.say("Parameter %s is now '%s'.", p.name, choose(p.name == "enable", titled(g.get(p.name) == "1"), g.get(p.name)))
	}
	if g.name == globalGroup {
		return c.prefs.save()
	}
	return nil
}

func typedLike(fallback, text string) (*value, error) {
	if fallback == "true" || fallback == "false" {
		on, err := parseFlag(text)
		return saveconfig.Bool(on), err
	} else if _, err := strconv.Atoi(fallback); err == nil {
		n, err := parseNumber(text)
		return saveconfig.Number(n), err
	}
	return saveconfig.String(text), nil
}
