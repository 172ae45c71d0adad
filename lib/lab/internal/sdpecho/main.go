// Sdpecho is an ordinary TCP server and client, which the tests run under sdpperf run.
//
//	sdpecho ADDR:PORT              serve: tell each client its address, then echo
//	sdpecho ADDR:PORT COUNT BYTES  connect COUNT times, and check the address and every byte
//	sdpecho offer ADDR:PORT        answer the queries of sdpperf run on a UDP port, offering every provider
package main

import (
	"bytes"
	"crypto/rand"
	"errors"
	"fmt"
	"io"
	"log"
	"net"
	"os"
	"strconv"
)

func main() {
	if len(os.Args) == 2 {
		log.Fatal(serve(os.Args[1]))
	}
	if os.Args[1] == "offer" {
		log.Fatal(answerQueries(os.Args[2]))
	}
	count, countErr := strconv.Atoi(os.Args[2])
	size, sizeErr := strconv.Atoi(os.Args[3])
	err := errors.Join(countErr, sizeErr)
	for i := 0; i < count && err == nil; i++ {
		err = ask(os.Args[1], size)
	}
	if err != nil {
		log.Fatal(err)
	}
}

func serve(addr string) error {
	listener, err := net.Listen("tcp", addr)
	if err != nil {
		return err
	}
	for {
		conn, err := listener.Accept()
		if err != nil {
			return err
		}
		go func() {
			defer conn.Close()
			fmt.Fprintln(conn, conn.RemoteAddr(), conn.LocalAddr())
			_, _ = io.Copy(conn, conn) // the client checks
		}()
	}
}

func answerQueries(addr string) error {
	udp, err := net.ListenPacket("udp", addr)
	if err != nil {
		return err
	}
	fmt.Println("listening on", addr)
	for query := make([]byte, 7); ; {
		_, client, err := udp.ReadFrom(query)
		if err != nil {
			return err
		}
		query[len(query)-1] = 0xff
		if _, err := udp.WriteTo(query, client); err != nil {
			return err
		}
	}
}

func ask(addr string, size int) error {
	conn, err := net.Dial("tcp", addr)
	if err != nil {
		return err
	}
	defer conn.Close()
	data := make([]byte, size)
	_, _ = rand.Read(data)
	sent := make(chan error, 1)
	go func() {
		_, err := conn.Write(data)
		sent <- errors.Join(err, conn.(*net.TCPConn).CloseWrite())
	}()
	got, err := io.ReadAll(conn)
	if err := errors.Join(err, <-sent); err != nil {
		return err
	}
	addresses := fmt.Sprintln(conn.LocalAddr(), conn.RemoteAddr())
	if conn.RemoteAddr().String() != addr || !bytes.Equal(got, append([]byte(addresses), data...)) {
		return fmt.Errorf("got %d bytes that begin %.60q, want %q and the %d that were sent", len(got), got, addresses, size)
	}
	return nil
}
