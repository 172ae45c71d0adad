package statetree

import (
	"fmt"
	"strings"
)

// A Port is one way for an SRP initiator to reach the daemon.
type Port struct {
	// Name is an address, or an adapter and a port number.
	Name string `json:"name"`
	// LoginInfo is a line for Linux's add_target.
	LoginInfo string `json:"login_info"`
}

func (p Port) dirName() string { return strings.ReplaceAll(p.Name, "/", "_") }
func (p Port) files() []file   { return []file{valueFile("login_info", p.LoginInfo)} }

// A Channel is one connection of an SRP session.
type Channel struct {
	Number int    `json:"number"`
	Peer   string `json:"peer"`
	// Credits is how many more requests the initiator may send now.
	Credits  uint64 `json:"credits"`
	Commands uint64 `json:"commands"`
	// Immediate and Tables count the commands that carried their data, and those
	// whose descriptors had to be fetched.
	Immediate uint64 `json:"immediate"`
	Tables    uint64 `json:"tables"`
	// Aborts counts the ABORT TASK requests that found their task.
	Aborts uint64 `json:"aborts"`
}

const channelFormat = "%d\t%s\t%d\t%d\t%d\t%d\t%d"

func (c Channel) columns() string {
	return fmt.Sprintf(channelFormat, c.Number, oneLine(c.Peer), c.Credits, c.Commands, c.Immediate, c.Tables, c.Aborts)
}

func formatChannels(channels []Channel) string {
	var text strings.Builder
	for _, c := range channels {
		text.WriteString(c.columns() + "\n")
	}
	return text.String()
}

func parseChannel(line string) (c Channel, err error) {
	_, err = fmt.Sscanf(line, channelFormat, &c.Number, &c.Peer, &c.Credits, &c.Commands, &c.Immediate, &c.Tables, &c.Aborts)
	c.Peer = oneLine(c.Peer)
	return c, err
}
