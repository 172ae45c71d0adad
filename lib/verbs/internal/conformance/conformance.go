// Package conformance tests a provider against the contracts of package verbs.
package conformance

import (
	"testing"

	"rdmastor/verbs"
)

// Run tests p by connecting it to itself through listeners on listen, whose
// port should be 0. It counts the process's goroutines, descriptors and
// allocations, so no other test may run in parallel with it.
func Run(t *testing.T, p verbs.Provider, listen verbs.Addr) {
	for _, test := range []struct {
		name string
		run  func(*rig)
	}{
		{"PrivateData", privateData},
		{"Info", info},
		{"Reject", reject},
		{"NobodyListens", nobodyListens},
		{"AddressInUse", addressInUse},
		{"DialCancelled", dialCancelled},
		{"ContextBoundsSetUpOnly", contextBoundsSetUpOnly},
		{"PrepareFails", prepareFails},
		{"ListenerClose", listenerClose},
		{"AcceptorFirst", acceptorFirst},

		{"SendsFillReceivesInOrder", sendsFillReceivesInOrder},
		{"Sizes", sizes},
		{"MixedWorkCompletesInOrder", mixedWorkCompletesInOrder},
		{"WriteLandsBeforeSend", writeLandsBeforeSend},
		{"QuietWork", quietWork},
		{"MoreWorkThanSendDepth", moreWorkThanSendDepth},
		{"MoreReadsThanAgreed", moreReadsThanAgreed},
		{"BothWaysAtOnce", bothWaysAtOnce},
		{"ConcurrentPosts", concurrentPosts},
		{"Inline", inline},
		{"KindsOfMemory", kindsOfMemory},

		{"PollDeadline", pollDeadline},
		{"Wake", wake},
		{"CloseUnblocksPoll", closeUnblocksPoll},
		{"PeerClose", peerClose},
		{"CloseUnderLoad", closeUnderLoad},

		{"ForbiddenAccess", forbiddenAccess},
		{"ReceiveTooSmall", receiveTooSmall},
		{"NoReadsAgreed", noReadsAgreed},
		{"SendWithInvalidate", sendWithInvalidate},

		{"NoLeaks", noLeaks},
		{"NoAllocations", noAllocations},
	} {
		t.Run(test.name, func(t *testing.T) { test.run(newRig(t, p, listen)) })
	}
}
