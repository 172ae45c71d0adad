package lunhistory

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"time"

	"rdmastor/internal/sys/durable"
)

const (
	journalVersion = 1
	// flushTimeout bounds how long a command waits for the journal, whose filesystem may be hung.
	flushTimeout = 250 * time.Millisecond
	// syncDelay lets one fsync cover the entries of a whole scan.
	syncDelay = 100 * time.Millisecond
	// retryInterval is the time between attempts to replace a journal that could not be written.
	retryInterval = 2 * time.Second
	// compactionSlack is how many obsolete entries the file may have, beyond one for each record.
	compactionSlack = 1024
)

// A journalHeader is the file's first line. Each later line is a [Record], which replaces
// any earlier one with the same nexus and LUN.
type journalHeader struct {
	Version int `json:"version"`
}

// journal is the state of a History's file. The History's lock guards it.
type journal struct {
	path    string // empty while the History is only in memory
	onError func(error)

	pending    []Record
	entryCount int // in the file
	// needsRewrite is set while the file lacks more than the pending entries.
	needsRewrite bool
	// flushed is closed when the writer has finished the next batch. It is nil if nothing is pending.
	flushed chan struct{}
	// isOverdue is set from a timeout or an error until the next successful write. Nothing waits meanwhile.
	isOverdue bool

	isWriting, needsSync, isSyncScheduled bool
}

// Load reads the file at path, which no other process may use, and saves changes there from now on.
// If inherited is not nil, it has the records of the program before a restart, and replaces the file.
// onError is called for a file that cannot be read, and once for each series of failed writes.
func (h *History) Load(path string, inherited []Record, onError func(error)) {
	records, isUsable := inherited, true
	if inherited == nil && path != "" {
		var err error
		if records, isUsable, err = readJournal(path); err != nil {
			onError(fmt.Errorf("reading %q: %w", path, err))
		}
	}
	h.mu.Lock()
	defer h.mu.Unlock()
	for _, r := range records {
		h.applyLocked(r)
	}
	if isUsable {
		h.path, h.onError, h.needsRewrite = path, onError, true
	}
	if len(inherited) > 0 {
		h.startWriterLocked()
	}
}

// readJournal returns the entries that are intact. isUsable is false if the file must not be replaced.
func readJournal(path string) (records []Record, isUsable bool, err error) {
	text, err := os.ReadFile(path)
	if errors.Is(err, fs.ErrNotExist) {
		return nil, true, nil
	} else if err != nil {
		return nil, false, err
	}
	firstLine, entries, _ := bytes.Cut(text, []byte{'\n'})
	var header journalHeader
	if err := json.Unmarshal(firstLine, &header); err != nil {
		return nil, true, fmt.Errorf("line 1: %w", err)
	} else if header.Version != journalVersion {
		return nil, false, fmt.Errorf("its version is %d, and this release reads %d", header.Version, journalVersion)
	}
	lineNumber := 1
	for line := range bytes.Lines(entries) {
		lineNumber++
		var r Record
		if lineErr := json.Unmarshal(line, &r); lineErr == nil {
			records = append(records, r)
		} else if bytes.HasSuffix(line, []byte{'\n'}) { // A power cut can truncate the last line.
			err = fmt.Errorf("line %d: %w", lineNumber, lineErr)
		}
	}
	return records, true, err
}

func (h *History) appendLocked(r Record) {
	// A rewrite covers every change, so a hung or full filesystem accumulates none.
	if h.entryCount+len(h.pending) > 2*h.recordCount+compactionSlack {
		h.needsRewrite, h.pending = true, nil
	}
	if !h.needsRewrite && h.path != "" {
		h.pending = append(h.pending, r)
	}
	h.startWriterLocked()
}

func (h *History) startWriterLocked() {
	if h.path == "" {
		return
	}
	if h.flushed == nil {
		h.flushed = make(chan struct{})
	}
	if !h.isWriting {
		h.isWriting = true
		go h.runWriter()
	}
}

// unlockAndFlush returns once the changes so far would survive a crash of the process, or after flushTimeout.
func (h *History) unlockAndFlush() {
	flushed, isOverdue := h.flushed, h.isOverdue
	h.mu.Unlock()
	if flushed == nil || isOverdue {
		return
	}
	select {
	case <-flushed:
	case <-time.After(flushTimeout):
		h.mu.Lock()
		defer h.mu.Unlock()
		h.isOverdue = h.isWriting
	}
}

// runWriter writes batches until nothing is pending.
func (h *History) runWriter() {
	h.mu.Lock()
	defer h.mu.Unlock()
	for hasFailed := false; h.flushed != nil; {
		flushed, batch, isRewrite := h.flushed, h.pending, h.needsRewrite
		h.flushed, h.pending, h.needsRewrite = nil, nil, false
		if isRewrite {
			batch, h.entryCount = h.listLocked(), 0
		}
		h.entryCount += len(batch)
		h.mu.Unlock()
		err := writeEntries(h.path, batch, isRewrite)
		if err != nil && isRewrite && !hasFailed {
			h.onError(fmt.Errorf("writing %q: %w", h.path, err))
		}
		h.mu.Lock()
		// A failed append is followed at once by a rewrite, which also replaces a file that was deleted.
		hasFailed = err != nil && isRewrite
		h.isOverdue = hasFailed
		close(flushed)
		if err != nil {
			h.needsRewrite, h.pending = true, nil
			h.startWriterLocked()
		} else if !isRewrite {
			h.needsSync = true
			h.scheduleSyncLocked()
		}
		if hasFailed {
			h.mu.Unlock()
			time.Sleep(retryInterval)
			h.mu.Lock()
		}
	}
	h.isWriting = false
}

func writeEntries(path string, entries []Record, isRewrite bool) error {
	var text bytes.Buffer
	encoder := json.NewEncoder(&text)
	if isRewrite {
		_ = encoder.Encode(journalHeader{journalVersion}) // These types have only strings and numbers.
	}
	for _, r := range entries {
		_ = encoder.Encode(r)
	}
	if isRewrite {
		return durable.WriteFile(path, text.Bytes())
	}
	file, err := os.OpenFile(path, os.O_WRONLY|os.O_APPEND, 0)
	if err != nil {
		return err
	}
	_, err = file.Write(text.Bytes())
	return errors.Join(err, file.Close())
}

func (h *History) scheduleSyncLocked() {
	if h.needsSync && !h.isSyncScheduled {
		h.isSyncScheduled = true
		time.AfterFunc(syncDelay, h.syncFile)
	}
}

// syncFile makes the appended entries survive a power cut. It runs beside the writer, so no command waits for it.
func (h *History) syncFile() {
	h.mu.Lock()
	h.needsSync = false
	h.mu.Unlock()
	file, err := os.Open(h.path)
	if err == nil {
		err = errors.Join(file.Sync(), file.Close())
	}
	h.mu.Lock()
	defer h.mu.Unlock()
	if err != nil {
		h.needsRewrite, h.pending = true, nil
		h.startWriterLocked()
	}
	h.isSyncScheduled = false
	h.scheduleSyncLocked()
}
