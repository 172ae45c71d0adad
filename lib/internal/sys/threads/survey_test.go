package threads

import (
	"slices"
	"testing"
	"time"
)

func TestASurveyLeavesAHungCallBehind(t *testing.T) {
	var (
		survey Survey
		order  []string
	)
	release := make(chan struct{})
	hung := survey.Go("/a/hung", func() { <-release; order = append(order, "first") })
	again := survey.Go("/a/hung", func() { order = append(order, "second") })
	<-survey.Go("/a/healthy", func() {})
	survey.Wait(time.Millisecond)
	if Returned(hung) || Returned(again) || !slices.Equal(Unanswered(), []string{"/a/hung"}) {
		t.Fatalf("unanswered are %q", Unanswered())
	}
	close(release)
	if <-again; !slices.Equal(order, []string{"first", "second"}) || len(Unanswered()) > 0 {
		t.Errorf("the calls ran as %q, and unanswered are %q", order, Unanswered())
	}
}
