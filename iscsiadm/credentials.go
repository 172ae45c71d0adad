package main

import (
	"cmp"
	"os"
	"slices"

	"rdmastor/internal/iscsi/chap"
	"rdmastor/internal/iscsi/initiator"
)

// cutCredentials takes CHAP credentials out of the URL in args, before a parser
// can repeat it in an error. What the URL leaves out comes from libiscsi's
// environment variables, which other users cannot see.
func cutCredentials(args []string) ([]string, chap.Config, error) {
	config := chap.Config{
		Initiator: chap.Credential{Name: os.Getenv("LIBISCSI_CHAP_USERNAME"), Secret: os.Getenv("LIBISCSI_CHAP_PASSWORD")},
		Target:    chap.Credential{Name: os.Getenv("LIBISCSI_CHAP_TARGET_USERNAME"), Secret: os.Getenv("LIBISCSI_CHAP_TARGET_PASSWORD")},
	}
	args = slices.Clone(args)
	for i, arg := range args {
		rest, given, err := initiator.CutCredentials(arg)
		if err != nil {
			return nil, config, usageError("%w", err)
		}
		args[i] = rest
		config.Initiator, config.Target = overlay(given.Initiator, config.Initiator), overlay(given.Target, config.Target)
	}
	switch {
	case config.Initiator.Name != "" && config.Initiator.Secret == "":
		return nil, config, usageError("CHAP has a user name but no password: set LIBISCSI_CHAP_PASSWORD")
	case config.Target.Name != "" && config.Target.Secret == "":
		return nil, config, usageError("mutual CHAP has the target's user name but not its password: set LIBISCSI_CHAP_TARGET_PASSWORD")
	}
	if err := config.Check(); err != nil {
		return nil, config, usageError("%w", err)
	}
	return args, config, nil
}

func overlay(top, bottom chap.Credential) chap.Credential {
	return chap.Credential{Name: cmp.Or(top.Name, bottom.Name), Secret: cmp.Or(top.Secret, bottom.Secret)}
}
