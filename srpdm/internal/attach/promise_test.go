package attach

import (
	"strings"
	"testing"

	"rdmastor/internal/testkit/promise"
)

func TestPromisedJSON(t *testing.T) {
	var empty strings.Builder
	writeJSON(&empty, nil)
	promise.Check(t, "json", promise.Keys(t, "document", empty.String()), promise.Fields[jsonPort]("port"))
}
