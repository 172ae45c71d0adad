package modes

import (
	"fmt"

	"rdmastor/iscsiadm/internal/db"
)

// hint tells a person something, once. Programs take any text on stderr for a failure, so they are not told.
func (c *command) hint(format string, args ...any) {
	text := fmt.Sprintf(format, args...)
	if !c.watched && c.o.Debug == 0 || c.hinted[text] {
		return
	}
	if c.hinted == nil {
		c.hinted = map[string]bool{}
	}
	c.hinted[text] = true
	c.Errorf("%s", text)
}

// readConfig reads iscsid.conf once. Programs hear of just the lines that open-iscsi would name to them.
func (c *command) readConfig() (_ *db.Config, err error) {
	if c.config != nil {
		return c.config, nil
	}
	if c.config, err = db.ReadConfig(db.ConfigFile); err != nil {
		return nil, err
	}
	for _, warning := range c.config.Warnings {
		for _, line := range warning.Stock {
			c.Errorf("%s", line)
		}
		c.hint("%s", warning.Cause)
	}
	return c.config, nil
}

func (c *command) hintIgnored(records ...*db.Record) {
	for _, record := range records {
		for _, key := range record.Ignored() {
			c.hint("%s is kept in the record, but has no effect", key)
		}
	}
}
