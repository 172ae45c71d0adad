package daemon

import (
	"fmt"
	"strings"

	"rdmastor/internal/server/config"
	"rdmastor/internal/store"
)

// CheckImageFormat returns an error if the regular file at path is a disk image that is not raw. A file that
// has been served passes, because a host may have written that header to its disk.
func CheckImageFormat(dataDir, path string, info store.Info) error {
	if info.Format == "" || len(findMarkers(dataDir, path, info.BackingID)) > 0 {
		return nil
	}
	// QEMU's options take a comma doubled.
	option := func(text string) string { return quoteForShell(strings.ReplaceAll(text, ",", ",,")) }
	export := path + ".raw"
	return fmt.Errorf("%q is a %s image, which a host would destroy; serve its bytes with raw:%[1]s, or serve the disk inside it as %[3]q after: "+
		"touch %s && qemu-storage-daemon --daemonize --blockdev driver=%[2]s,node-name=disk,file.driver=file,file.filename=%[5]s "+
		"--export type=fuse,id=disk,node-name=disk,writable=on,allow-other=off,mountpoint=%s",
		path, info.Format, export, quoteForShell(export), option(path), option(export))
}

func quoteForShell(text string) string { return "'" + strings.ReplaceAll(text, "'", `'\''`) + "'" }

// checkDiskFormat applies CheckImageFormat to a DISK argument.
func checkDiskFormat(dataDir string, spec *config.Store, info store.Info) error {
	switch {
	case !spec.MustBeRawFormat || info.Format == "":
		return nil
	case spec.Image != "":
		return fmt.Errorf("%q is a %s image; convert it with qemu-img convert -O raw, or load its bytes with ram:raw:%[1]s", spec.Image, info.Format)
	}
	return CheckImageFormat(dataDir, spec.Path, info)
}
