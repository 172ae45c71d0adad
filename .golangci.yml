version: "2"

run:
  tests: true

linters:
  default: standard
  enable:
    - bidichk
    - copyloopvar
    - depguard
    - durationcheck
    - errorlint
    - gochecknoinits
    - gocritic
    - makezero
    - misspell
    - nolintlint
    - reassign
    - revive
    - unconvert
    - wastedassign
  settings:
    depguard:
      # Each part of lib/internal imports only those below it. See rdmastor(7).
      rules:
        testkit:
          files: ["!$test", "!**/lib/internal/testkit/**", "!**/lib/lab/**"]
          deny: [{ pkg: rdmastor/internal/testkit, desc: only tests import testkit }]
        store:
          files: ["**/lib/internal/store/**", "!$test"]
          deny:
            - { pkg: rdmastor/internal/server, desc: it is above store }
        iscsi:
          files: ["**/lib/internal/iscsi/**", "!$test"]
          deny:
            - { pkg: rdmastor/internal/server, desc: it is above iscsi }
            - { pkg: rdmastor/internal/store, desc: it is above iscsi }
        net:
          files: ["**/lib/internal/net/**", "!$test"]
          deny:
            - { pkg: rdmastor/internal/server, desc: it is above net }
            - { pkg: rdmastor/internal/store, desc: it is above net }
            - { pkg: rdmastor/internal/iscsi, desc: it is above net }
        cli:
          files: ["**/lib/internal/cli/**", "!$test"]
          deny:
            - { pkg: rdmastor/internal/server, desc: it is above cli }
            - { pkg: rdmastor/internal/store, desc: it is above cli }
            - { pkg: rdmastor/internal/iscsi, desc: it is above cli }
            - { pkg: rdmastor/internal/net, desc: it is above cli }
        sys:
          files: ["**/lib/internal/sys/**", "!$test"]
          deny:
            - { pkg: rdmastor/internal/server, desc: it is above sys }
            - { pkg: rdmastor/internal/store, desc: it is above sys }
            - { pkg: rdmastor/internal/iscsi, desc: it is above sys }
            - { pkg: rdmastor/internal/net, desc: it is above sys }
            - { pkg: rdmastor/internal/cli, desc: it is above sys }
    gocritic:
      disabled-checks:
        - ifElseChain
    nolintlint:
      require-explanation: true
      require-specific: true
    revive:
      rules:
        - name: atomic
        - name: blank-imports
        - name: constant-logical-expr
        - name: context-keys-type
        - name: dot-imports
        - name: error-naming
        - name: error-return
        - name: errorf
        - name: identical-branches
        - name: indent-error-flow
        - name: modifies-value-receiver
        - name: package-comments
        - name: range
        - name: receiver-naming
        - name: string-of-int
        - name: superfluous-else
        - name: unconditional-recursion
        - name: unreachable-code
        - name: var-naming
        - name: waitgroup-by-value
  exclusions:
    presets:
      - std-error-handling
    rules:
      # cgo writes "0 == 0" into its check of a pointer to a pointer.
      - { path: lib/internal/sys/ceph/, linters: [gocritic], text: dupSubExpr }

formatters:
  enable:
    - gofmt

issues:
  max-issues-per-linter: 0
  max-same-issues: 0
