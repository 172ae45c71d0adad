package lab_test

import (
	"encoding/json"
	"fmt"
	"slices"
	"testing"

	"rdmastor/lab"
)

const ioInitiator = "iqn.2026-01.test.lab:io"

// checkUserspaceInitiator runs iscsiadm -m io on client, against a disk that
// file on server backs and that holds content.
func checkUserspaceInitiator(t *testing.T, l *lab.Lab, client, server *lab.Machine, url, provider, file string, content []byte) {
	t.Helper()
	const io = `io() { "${command[@]}" "$@"; }; scratch=$1 command=("${@:2}"); `
	scratch := client.TempDir(t)
	command := []string{scratch, l.Build(t, "rdmastor/iscsiadm"), "-m", "io", "--initiator-name", ioInitiator, url}

	var info struct {
		Size     int    `json:"size"`
		Provider string `json:"provider"`
	}
	text := client.Run(t, io+"io -o info --json", command...)
	if err := json.Unmarshal([]byte(text), &info); err != nil || info.Size != len(content) || info.Provider != provider {
		t.Errorf("-o info printed %s(%v), want size %d and provider %q", text, err, len(content), provider)
	}
	client.Run(t, io+`io -o read >"$scratch/read"`, command...)
	checkSame(t, "what was read", client.ReadFile(t, scratch+"/read"), content)

	want := slices.Clone(content)
	offset := 0
	for i, size := range []int{512, 8*kib + 512, 256*kib + 512, 4 * mib} {
		offset += 512
		data := noise(byte(100+i), size)
		client.WriteFile(t, scratch+"/data", data)
		client.Run(t, io+fmt.Sprintf(`io -o write --offset %d <"$scratch/data"`, offset), command...)
		offset += copy(want[offset:], data)
	}
	checkSame(t, "the backing file", server.ReadFile(t, file), want)

	client.Run(t, io+`io -o read --offset 1536 --length 300K >"$scratch/read"`, command...)
	checkSame(t, "the range that was read", client.ReadFile(t, scratch+"/read"), want[1536:][:300*kib])
}

func TestUserspaceInitiator(t *testing.T) {
	tgt := func(transport lab.Transport) func(*testing.T, *lab.Lab, string) string {
		return func(t *testing.T, l *lab.Lab, file string) string {
			target, _ := l.Guest.StartTgt(t, transport, lab.GuestIP, file, ioInitiator)
			return target.URL(transport)
		}
	}
	lio := func(transport lab.Transport) func(*testing.T, *lab.Lab, string) string {
		return func(t *testing.T, l *lab.Lab, file string) string { return l.StartLIO(t, file).URL(transport) }
	}
	for _, c := range []struct {
		name     string
		lab      func(*testing.T) *lab.Lab
		serve    func(t *testing.T, l *lab.Lab, file string) (url string)
		provider string // the client runs in the guest for rdmacore, and otherwise on the host
	}{
		{name: "iwarp to tgt on siw", lab: siwLab, serve: tgt(lab.ISER), provider: "iwarp"},
		{name: "rdmacore to LIO on rxe", lab: rxeLab, serve: lio(lab.ISER), provider: "rdmacore"},
		{name: "tcp to tgt", lab: siwLab, serve: tgt(lab.TCP)},
		{name: "tcp to LIO", lab: rxeLab, serve: lio(lab.TCP)},
	} {
		t.Run(c.name, func(t *testing.T) {
			l := c.lab(t)
			client := l.Host
			if c.provider == "rdmacore" {
				client = l.Guest
			}
			file := l.Guest.TempDir(t) + "/disk"
			content := noise(9, 5*mib)
			l.Guest.WriteFile(t, file, content)
			checkUserspaceInitiator(t, l, client, l.Guest, c.serve(t, l, file), c.provider, file, content)
		})
	}
}
