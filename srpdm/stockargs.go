package main

import (
	"errors"
	"fmt"
	"regexp"
	"slices"
	"strings"

	"github.com/alecthomas/kong"

	"rdmastor/internal/cli"
	"rdmastor/internal/cli/getopt"
)

// parseAsStock fills grammar from a command line that rdma-core's programs would run with.
// It returns a note for each part that they take in a doubtful way.
func parseAsStock(tool cli.Tool, grammar any, args []string) (notes []string, err error) {
	if _, completing := cli.CompletionRequest(args); !completing {
		if args, notes, err = respell(optionsOf(kong.Must(grammar)), args); err != nil {
			return nil, fmt.Errorf("%w (see %s --help)", err, tool.Name)
		}
	}
	_, err = tool.Parse(grammar, args)
	return notes, err
}

func optionsOf(parser *kong.Kong) (options []getopt.Option) {
	for _, f := range parser.Model.Flags {
		options = append(options, getopt.Option{Short: f.Short, Long: f.Name, HasValue: !f.IsBool(), Addition: f.Name != "systemd"})
		for _, alias := range f.Aliases {
			options = append(options, getopt.Option{Long: alias, HasValue: !f.IsBool(), Addition: true})
		}
	}
	return options
}

// respell reads args as getopt_long does, and spells them out for kong.
func respell(options []getopt.Option, args []string) (spelled, notes []string, err error) {
	tokens, operands := getopt.Split(options, args)
	for _, token := range tokens {
		if token.Mistake != "" {
			return nil, nil, errors.New(token.Mistake)
		}
		if !token.HasValue {
			spelled = append(spelled, "--"+token.Long)
			continue
		}
		value := asAtoi(token.Short, token.Value)
		if strings.ContainsRune("trRT", token.Short) && negative.MatchString(value) {
			notes = append(notes, fmt.Sprintf("-%c is %q: using the default, since it is negative", token.Short, token.Value))
			continue
		}
		if value != token.Value {
			notes = append(notes, fmt.Sprintf("-%c is %q: taking it as %s", token.Short, token.Value, value))
		}
		spelled = append(spelled, "--"+token.Long+"="+value)
	}
	if slices.Contains(operands, "-") {
		spelled = append(spelled, "-")
	}
	for _, operand := range operands {
		if operand != "-" {
			notes = append(notes, fmt.Sprintf("ignoring the argument %q (to connect to the lines of a file: - < FILE)", operand))
		}
	}
	return spelled, notes, nil
}

var (
	leadingNumber = regexp.MustCompile(`^\s*\+?(-?0*[1-9]\d*)`)
	negative      = regexp.MustCompile(`^-0*[1-9]\d*$`)
)

// asAtoi drops what follows the digits of an option that takes a number. rdma-core refuses text that would come to 0.
func asAtoi(letter rune, value string) string {
	if device, port, found := strings.Cut(value, ":"); letter == 'j' && found {
		return device + ":" + asAtoi('p', port)
	}
	if number := leadingNumber.FindStringSubmatch(value); number != nil && strings.ContainsRune("ptrRTl", letter) {
		return number[1]
	}
	return value
}
