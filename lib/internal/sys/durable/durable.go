// Package durable changes files so that a power cut cannot undo the change once
// the call has returned. What it creates is private: files have mode 0600 and
// directories 0700.
package durable

import (
	"context"
	"crypto/rand"
	"errors"
	"io/fs"
	"os"
	"path/filepath"
)

// StagingPrefix starts the name of unfinished work, which a killed writer leaves behind.
const StagingPrefix = ".staged-"

// StagingPath returns an unused name in dir.
func StagingPath(dir string) string { return filepath.Join(dir, StagingPrefix+rand.Text()) }

// WriteFile replaces path atomically, and makes its directory if need be. After
// an error, path has either its old contents or the new.
func WriteFile(path string, data []byte) error { return WriteFileVia(filepath.Dir(path), path, data) }

// WriteFileVia is [WriteFile] for a directory whose readers must never see a
// staged file. It stages in another, which must be on the same mount.
func WriteFileVia(stagingDir, path string, data []byte) error {
	return writeFile(context.Background(), stagingDir, path, data)
}

// WriteFileContext is [WriteFile], but leaves path as it is if ctx is canceled while data is being staged.
func WriteFileContext(ctx context.Context, path string, data []byte) error {
	return writeFile(ctx, filepath.Dir(path), path, data)
}

func writeFile(ctx context.Context, stagingDir, path string, data []byte) error {
	if err := MkdirAll(filepath.Dir(path)); err != nil {
		return err
	}
	staged := StagingPath(stagingDir)
	f, err := os.OpenFile(staged, os.O_WRONLY|os.O_CREATE|os.O_EXCL, 0o600)
	if err != nil {
		return err
	}
	if _, err = f.Write(data); err == nil {
		err = f.Sync()
	}
	if err = errors.Join(err, f.Close(), ctx.Err()); err == nil {
		err = os.Rename(staged, path)
	}
	if err != nil {
		_ = os.Remove(staged)
		return err
	}
	return SyncDir(filepath.Dir(path))
}

// Remove removes a file if it exists. It syncs the directory either way, since
// an earlier call may have failed between the two steps.
func Remove(path string) error {
	err := os.Remove(path)
	if err == nil || errors.Is(err, fs.ErrNotExist) {
		err = SyncDir(filepath.Dir(path))
	}
	if errors.Is(err, fs.ErrNotExist) {
		return nil
	}
	return err
}

// MkdirAll makes dir and its missing parents.
func MkdirAll(dir string) error {
	parent := filepath.Dir(dir)
	if parent == dir || isDir(dir) {
		return nil
	}
	if err := MkdirAll(parent); err != nil {
		return err
	}
	if err := os.Mkdir(dir, 0o700); err != nil && !isDir(dir) {
		return err
	}
	return SyncDir(parent)
}

func isDir(path string) bool {
	info, err := os.Stat(path)
	return err == nil && info.IsDir()
}

// SyncDir puts the names in dir on stable storage.
func SyncDir(dir string) error {
	f, err := os.Open(dir)
	if err != nil {
		return err
	}
	return errors.Join(f.Sync(), f.Close())
}
