package main

import (
	"maps"
	"slices"

	"rdmastor/internal/cli"
)

// completion adds the choices that kong does not know, since open-iscsi has its own words for a wrong one.
func (p *stockParser) completion() cli.Command {
	command := cli.CommandOf(p.kong.Model.Node)
	for i := range command.Flags {
		switch flag := &command.Flags[i]; flag.Short {
		case 'm':
			flag.Values = append(slices.Sorted(maps.Keys(modeLetters)), "io")
		case 'o':
			flag.Values = slices.Sorted(maps.Keys(operations))
		}
	}
	return command
}
