package trace

import (
	"bytes"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"github.com/google/renameio/v2"
	"github.com/klauspost/compress/zstd"
)

const (
	suffix = ".pcapng.zst"
	// FileName is that of the trace that is on, or was last.
	FileName     = "trace" + suffix
	previousName = "trace-previous" + suffix
	maxTraceFile = 16 << 20

	keptDrops, keptRefusals = 64, 16

	// frameEnd is an empty last block (RFC 8878 3.1.1.2). It ends a frame that has no checksum.
	frameEnd = "\x01\x00\x00"
)

// A kind is a class of files of last PDUs.
type kind struct {
	prefix string
	kept   int
}

var dropKind, refusalKind = kind{"drop-", keptDrops}, kind{"refusal-", keptRefusals}

// files are the traces in one directory. Only its owner may read them, since
// they hold the keys of initiators' memory.
type files struct {
	program, dir string
	limit        int
	encoder      *zstd.Encoder
}

func (f *files) prepare() (err error) {
	if f.encoder == nil {
		f.encoder, err = zstd.NewWriter(nil, zstd.WithEncoderLevel(zstd.SpeedFastest), zstd.WithEncoderCRC(false),
			zstd.WithEncoderConcurrency(1), zstd.WithWindowSize(256<<10), zstd.WithLowerEncoderMem(true))
	}
	if mkdirErr := os.Mkdir(f.dir, 0o700); !errors.Is(mkdirErr, fs.ErrExist) {
		err = errors.Join(err, mkdirErr)
	}
	return err
}

// save writes one connection's last events, and deletes the oldest such file.
func (f *files) save(kind kind, events []event) error {
	c, err := newCapture(f.program)
	err = errors.Join(err, f.prepare())
	for i := 0; i < len(events) && err == nil; i++ {
		err = c.add(&events[i], 0)
	}
	if err != nil {
		return err
	}
	content, err := c.take()
	if err != nil {
		return err
	}
	name := f.freeName(kind, &events[len(events)-1])
	if err := renameio.WriteFile(filepath.Join(f.dir, name), f.encoder.EncodeAll(content, nil), 0o600, renameio.WithTempDir(f.dir)); err != nil {
		return err
	}
	entries, err := os.ReadDir(f.dir)
	entries = slices.DeleteFunc(entries, func(e fs.DirEntry) bool {
		// The new file stays even if the clock was set back.
		return e.Name() == name || !strings.HasPrefix(e.Name(), kind.prefix) || !strings.HasSuffix(e.Name(), suffix)
	})
	for _, old := range entries[:max(0, len(entries)+1-kind.kept)] {
		err = errors.Join(err, os.Remove(filepath.Join(f.dir, old.Name())))
	}
	return err
}

// freeName takes the first unused microsecond, since a host's connections may end together.
func (f *files) freeName(kind kind, last *event) string {
	for at := time.Unix(0, last.at).UTC(); ; at = at.Add(time.Microsecond) {
		name := fmt.Sprintf("%s%s-%v%s", kind.prefix, at.Format("20060102T150405.000000Z"), last.flow.remote.Addr().WithZone(""), suffix)
		if _, err := os.Lstat(filepath.Join(f.dir, name)); err != nil {
			return name
		}
	}
}

// running is a trace that is on. Its file is one zstd frame, since Wireshark
// loses its way between several. Each write replaces the frame's end and adds a
// new one, so that the file can be read at any time.
type running struct {
	files   *files
	file    *os.File
	size    int           // up to frameEnd
	blocks  *bytes.Buffer // from the encoder
	capture *capture
}

// start moves the last trace aside and begins a new one.
func (f *files) start() (*running, error) {
	c, err := newCapture(f.program)
	if err := errors.Join(err, f.prepare()); err != nil {
		return nil, err
	}
	path := filepath.Join(f.dir, FileName)
	if err := os.Rename(path, filepath.Join(f.dir, previousName)); err != nil && !errors.Is(err, fs.ErrNotExist) {
		return nil, err
	}
	file, err := os.OpenFile(path, os.O_WRONLY|os.O_CREATE|os.O_EXCL, 0o600)
	if err != nil {
		return nil, err
	}
	r := &running{files: f, file: file, blocks: &bytes.Buffer{}, capture: c}
	f.encoder.Reset(r.blocks)
	if err := r.write(); err != nil {
		return nil, errors.Join(err, file.Close())
	}
	return r, nil
}

func (r *running) add(e *event, lost uint64) error {
	// Compression cannot make the next write much larger than writeSize.
	if r.size+2*writeSize > r.files.limit {
		next, err := r.files.start()
		if err != nil {
			return err
		}
		full := r.file
		*r = *next
		if err := full.Close(); err != nil {
			return err
		}
	}
	if err := r.capture.add(e, lost); err != nil || r.capture.Len() < writeSize {
		return err
	}
	return r.write()
}

func (r *running) write() error {
	content, err := r.capture.take()
	if err != nil || len(content) == 0 {
		return err
	}
	_, err = r.files.encoder.Write(content)
	if err := errors.Join(err, r.files.encoder.Flush()); err != nil {
		return err
	}
	defer r.blocks.Reset()
	r.blocks.WriteString(frameEnd)
	if _, err := r.file.WriteAt(r.blocks.Bytes(), int64(r.size)); err != nil {
		// A full disk then costs only this write.
		_, endErr := r.file.WriteAt([]byte(frameEnd), int64(r.size))
		return errors.Join(err, endErr, r.file.Truncate(int64(r.size+len(frameEnd))))
	}
	r.size += r.blocks.Len() - len(frameEnd)
	return nil
}
