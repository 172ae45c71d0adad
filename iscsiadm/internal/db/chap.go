package db

import "strings"

// InheritCHAP copies the CHAP settings of previous into record, which was seeded from c
// and replaces previous. The settings that c, or the firmware, gave record take precedence.
// A name and its secret always come from the same source.
func (c *Config) InheritCHAP(record, previous *Record) {
	prefix := "node.session.auth."
	if record.kind == Discovery {
		prefix = "discovery.sendtargets.auth."
	}
	copyValue := func(key string) { record.put(schemas[record.kind].byKey[key], previous.Get(key)) }
	for _, suffix := range []string{"", "_in"} {
		name, secret := prefix+"username"+suffix, prefix+"password"+suffix
		isComplete := record.Get(name) != "" && record.Get(secret) != ""
		if !isComplete && (previous.Get(name) != "" || previous.Get(secret) != "") {
			copyValue(name)
			copyValue(secret)
		}
	}
	for _, key := range []string{prefix + "authmethod", KeyCHAPAlgorithms} {
		_, differsFromDefault := record.values[key]
		if !differsFromDefault && !strings.EqualFold(c.Get(key), record.Get(key)) {
			copyValue(key)
		}
	}
}
