package saveconfig

import (
	"os"
	"path/filepath"
	"strings"
	"time"

	"rdmastor/internal/sys/threads"
)

// probePatience is how long a load waits for filesystems that do not answer at once.
const probePatience = time.Second

// A probe is what a filesystem says of a path.
type probe struct {
	answered, exists, device bool
	canonical                string
}

func probePath(path string) probe {
	p := probe{answered: true, canonical: canonicalPath(path)}
	if info, err := os.Stat(path); err == nil {
		p.exists, p.device = true, info.Mode()&os.ModeDevice != 0
	} else if _, err := os.Lstat(path); err == nil {
		p.exists = true
	}
	return p
}

// probeDevs looks at the dev of every storage object, so that reading them waits for nothing.
func (l *loader) probeDevs(list node) {
	var survey threads.Survey
	results, calls := map[string]*probe{}, map[string]<-chan struct{}{}
	for o := range list.quiet().objects() {
		if path, _ := o.get("dev").text(); filepath.IsAbs(path) && results[path] == nil {
			result := new(probe)
			results[path], calls[path] = result, survey.Go(path, func() { *result = probePath(path) })
		}
	}
	survey.Wait(probePatience)
	for path, done := range calls {
		if l.probes[path] = (probe{canonical: filepath.Clean(path)}); threads.Returned(done) {
			l.probes[path] = *results[path]
		}
	}
}

// mayBeDevice goes by the name of a path that is absent or does not answer.
func (p probe) mayBeDevice() bool {
	inDev := strings.HasPrefix(p.canonical, "/dev/") && !strings.HasPrefix(p.canonical, "/dev/shm/")
	return p.device || !p.answered || !p.exists && inDev
}

// lastingPath is the canonical path, except that a link to a device stays as it
// is: /dev/vg/data is the same disk after a reboot, while /dev/dm-3 may not be.
func (l *loader) lastingPath(path string) string {
	if l.probes[path].device {
		return filepath.Clean(path)
	}
	return l.probes[path].canonical
}

// canonicalPath resolves the links in as much of an absolute path as exists.
func canonicalPath(path string) string {
	if resolved, err := filepath.EvalSymlinks(path); err == nil {
		return resolved
	}
	dir, name := filepath.Split(strings.TrimRight(path, "/"))
	if dir == "" {
		return path
	}
	return filepath.Join(canonicalPath(dir), name)
}
