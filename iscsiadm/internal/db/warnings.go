package db

import (
	"fmt"
	"slices"
	"strings"

	"rdmastor/internal/cli"
)

// A Warning is about one line of iscsid.conf.
type Warning struct {
	// Cause names the file and the line, and says what became of it. It never quotes a secret.
	Cause string
	// Stock is what open-iscsi prints for the line, which may be nothing.
	Stock []string
}

// ignoredKeys are stored for open-iscsi's sake, and change nothing here.
var ignoredKeys = []string{
	"node.session.initial_cmdsn", "node.session.xmit_thread_priority", "node.session.err_timeo.host_reset_timeout",
	"node.session.iscsi.MaxConnections", "node.session.iscsi.ERL", "node.session.sess_reopen_log_freq", "node.session.conn_reopen_log_freq",
	"node.conn[0].tcp.type_of_service", "node.conn[0].tcp.congestion_control", "node.conn[0].timeo.auth_timeout",
	"node.conn[0].iscsi.IFMarker", "node.conn[0].iscsi.OFMarker", "discovery.sendtargets.timeo.auth_timeout",
	"discovery.sendtargets.use_discoveryd", "discovery.sendtargets.discoveryd_poll_inval", //nolint:misspell // open-iscsi's keys
}

// Ignored lists the keys that have no effect, and that the record has changed from the default.
func (r *Record) Ignored() (keys []string) {
	defaults := New(r.kind)
	for _, key := range ignoredKeys {
		if r.Get(key) != defaults.Get(key) {
			keys = append(keys, key)
		}
	}
	return keys
}

// warningFor judges line n, whose setting was loaded with the given result. A sound line has no Cause.
func warningFor(n int, line string, s Setting, err error) Warning {
	f := schemas[Node].find(s.Key)
	if f == nil {
		f = schemas[Discovery].find(s.Key)
	}
	switch {
	case s.Key == "" && strings.ContainsAny(line, space):
		return Warning{"it is ignored: " + err.Error(), []string{fmt.Sprintf("Config file line %d does not have '=' separator", n)}}
	case s.Key == "":
		return Warning{"it is ignored: " + err.Error(), []string{fmt.Sprintf("Config file line %d does not have value", n)}}
	case s.Value == "":
		return Warning{"it is ignored: it has no value", []string{fmt.Sprintf("Config file line %d does not have value", n)}}
	case f == nil:
		return Warning{Cause: doubtAboutOtherKey(s)}
	case f.form == formList:
		return listWarning(f, s, err)
	case err != nil && f.form == formChoice:
		return Warning{"it is ignored: " + err.Error(), []string{
			fmt.Sprintf("config file line %d contains unknown value format '%s' for parameter name '%s'", n, s.Value, f.key),
		}}
	case err != nil:
		return Warning{Cause: "it is ignored: " + err.Error()}
	case f.form == formText && (strings.Contains(s.Value, " #") || strings.Contains(s.Value, "\t#") || isQuoted(s.Value)):
		return Warning{Cause: "the quotes or the comment are part of the value of " + f.key}
	case f.form == formNumber && strings.Trim(trim(strings.Split(s.Value, "#")[0]), "+-0123456789") != "":
		return Warning{Cause: fmt.Sprintf("only the leading digits of %q count", s.Value)}
	case slices.Contains(ignoredKeys, f.key) && !strings.EqualFold(s.Value, f.initial):
		return Warning{Cause: f.key + " has no effect"}
	}
	return Warning{}
}

func isQuoted(value string) bool {
	return len(value) > 1 && (value[0] == '"' || value[0] == '\'') && value[len(value)-1] == value[0]
}

func listWarning(f *field, s Setting, err error) (w Warning) {
	if s.Value == emptyMark {
		return w
	}
	for _, word := range listItems(s.Value) {
		if !slices.Contains(f.choices, strings.ToUpper(word)) {
			w.Cause = fmt.Sprintf("%s: words other than %q are ignored", f.key, f.choices)
			w.Stock = append(w.Stock, fmt.Sprintf("Ignoring unknown value '%s' for '%s'", word, f.key))
		}
	}
	if err != nil {
		w.Cause = "it is ignored: " + err.Error()
	}
	return w
}

// doubtAboutOtherKey is for a key that no record has.
func doubtAboutOtherKey(s Setting) string {
	switch key := strings.ToLower(s.Key); {
	case key == "iscsid.safe_logout":
		if !strings.EqualFold(s.Value, "Yes") && !strings.EqualFold(s.Value, "No") {
			return fmt.Sprintf("%s is %q, which counts as Yes", key, s.Value)
		}
	case key == "iscsid.startup" || key == "iscsid.ipc_auth_uid": // Distributions set these, and we need neither.
	case slices.Contains(ignoredKeys, key) || strings.HasPrefix(key, "discovery.isns.") || strings.HasPrefix(key, "isns."):
		return key + " has no effect"
	case !strings.Contains(key, ".") || strings.Contains(key, "password") && !strings.HasSuffix(strings.Fields(key)[0], "password"):
		return "it is ignored: there is no such setting" // A line that lacks its first "=" may have part of a secret here.
	default:
		return fmt.Sprintf("it is ignored: there is no setting %q", cli.Clip(strings.Fields(s.Key)[0], maxWord))
	}
	return ""
}
