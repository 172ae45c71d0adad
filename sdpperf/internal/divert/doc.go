// Package divert carries an unmodified program's TCP connections over SDP.
//
// [Run] starts a supervisor, puts a seccomp filter on its own process and becomes the
// program. So signals and the exit status need no forwarding. The supervisor answers the
// socket calls of the program and its descendants, and ends after the last of them.
// The first process of a PID namespace is itself the supervisor; see runAsInit.
//
//	program's socket -- loopback TCP -- supervisor -- SDP -- peer
//
// The program always keeps the socket that it made, so options, copies of the descriptor
// and epoll registrations hold. The supervisor borrows a copy for the time of one call.
//
//	connect       The supervisor dials SDP, and connects the socket to itself; see gate.
//	listen        The supervisor listens on the same port. It connects the socket to itself
//	              and sends one byte for each waiting client, which makes poll work.
//	accept        Takes one byte, and returns a plain client's own socket or a loopback one.
//	getsockname,  Return the addresses of the SDP connection; see registry.
//	getpeername
//	setsockopt    Keeps a socket with an access restriction on TCP; see restriction.go.
//	bind          First frees the ports of listeners that the program has closed.
//
// Each call has a goroutine. Only supervisor.listening is held while other locks are taken.
package divert
