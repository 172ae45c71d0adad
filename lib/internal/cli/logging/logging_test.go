package logging

import (
	"io"
	"log/slog"
	"strings"
	"testing"
	"testing/synctest"
	"time"
)

func TestRepeatsAreLimitedAndCounted(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var out strings.Builder
		log := New(&out, slog.LevelWarn)
		for i := range 100 {
			log.With("try", i).Warn("flood")
			log.Info("hidden")
		}
		log.Warn("other", "name", "a\nb\x1b")
		time.Sleep(logWindow + time.Second)
		log.Warn("flood")
		log.Close(time.Second)

		for text, want := range map[string]int{
			"msg=flood": logBurst + 1, "message=flood count=80\n": 1, "hidden": 0, `name="a\nb\x1b"`: 1,
		} {
			if got := strings.Count(out.String(), text); got != want {
				t.Errorf("%q appears %d times, want %d", text, got, want)
			}
		}
	})
}

func TestAStalledReaderBlocksNobody(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		reader, writer := io.Pipe()
		queue := newLogQueue(writer)
		line := []byte(strings.Repeat("x", 1023) + "\n")
		_, _ = queue.Write(line)
		synctest.Wait()
		for range maxLogBacklog/len(line) + 7 {
			_, _ = queue.Write(line)
		}
		queue.close(time.Second)

		go func() {
			<-queue.done
			_ = writer.Close()
		}()
		if text, _ := io.ReadAll(reader); !strings.HasSuffix(string(text), "read too slowly\" lost=7\n") {
			t.Errorf("the log ends %q", text[len(text)-60:])
		}
	})
}
