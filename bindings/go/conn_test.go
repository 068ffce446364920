package rds_test

// What is particular to Go. `make test` runs this beside the suite that all languages share, with a
// daemon at $RDSD_SOCKET that serves $RDS_ADDRESS.

import (
	"bytes"
	"errors"
	"net"
	"os"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"rdsd/rds"
)

func check(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func expect(t *testing.T, err, kind error, cause string) {
	t.Helper()
	if !errors.Is(err, kind) || !strings.Contains(err.Error(), cause) {
		t.Fatalf("got %v; want %v, and %q in it", err, kind, cause)
	}
}

func listen(t *testing.T) *rds.Conn {
	t.Helper()
	host := os.Getenv("RDS_ADDRESS")
	if host == "" {
		t.Fatal("set RDS_ADDRESS to an address that a running rdsd serves")
	}
	conn, err := rds.Listen(net.JoinHostPort(host, "0"))
	check(t, err)
	t.Cleanup(func() { conn.Close() })
	check(t, conn.SetDeadline(time.Now().Add(time.Minute)))
	return conn
}

func TestAnyAddressTypeIsTakenAndALongMessageIsCut(t *testing.T) {
	conn := listen(t)
	own := conn.LocalAddr().(rds.Addr)
	for _, to := range []net.Addr{own, &own, net.UDPAddrFromAddrPort(own.AddrPort)} {
		_, err := conn.WriteTo([]byte("hello"), to)
		check(t, err)
		buffer := make([]byte, 4)
		count, from, err := conn.ReadFrom(buffer)
		check(t, err)
		if string(buffer[:count]) != "hell" || from != own || from.Network() != "rds" {
			t.Fatalf("got %q from %v", buffer[:count], from)
		}
	}
	for _, to := range []net.Addr{nil, rds.Addr{}, &net.UDPAddr{Port: 9}} {
		if _, err := conn.WriteTo(nil, to); err == nil || !strings.Contains(err.Error(), "wildcard") {
			t.Fatalf("%v gave %v", to, err)
		}
	}
}

func TestADeadlineEndsAReadThatWaitsAndCanBeRenewed(t *testing.T) {
	conn := listen(t)
	time.AfterFunc(10*time.Millisecond, func() { conn.SetDeadline(time.Now()) })
	_, _, err := conn.ReadFrom(nil)
	expect(t, err, os.ErrDeadlineExceeded, "no message came")
	if !err.(net.Error).Timeout() {
		t.Fatalf("%v is no timeout", err)
	}
	_, err = conn.WriteTo([]byte("late"), conn.LocalAddr())
	expect(t, err, os.ErrDeadlineExceeded, "")
	check(t, conn.SetDeadline(time.Time{}))
	_, err = conn.WriteTo([]byte("in time"), conn.LocalAddr())
	check(t, err)
	item, err := conn.Receive()
	check(t, err)
	if string(item.(rds.Message).Data) != "in time" {
		t.Fatalf("got %v", item)
	}
}

func TestCloseEndsAReadThatWaits(t *testing.T) {
	conn := listen(t)
	time.AfterFunc(10*time.Millisecond, func() { conn.Close() })
	_, _, err := conn.ReadFrom(nil)
	expect(t, err, net.ErrClosed, "")
	expect(t, conn.Close(), net.ErrClosed, "")
}

func TestGoroutinesShareASocket(t *testing.T) {
	const senders, count = 8, 200
	server, client := listen(t), listen(t)
	size := func(number int) int { return 2 + number%50/49*400_000 }
	var group sync.WaitGroup
	defer group.Wait()
	for name := byte(0); name < senders; name++ {
		group.Add(1)
		go func(name byte) {
			defer group.Done()
			for number := 0; number < count; number++ {
				message := bytes.Repeat([]byte{name, byte(number)}, size(number)/2)
				if _, err := client.WriteTo(message, server.LocalAddr()); err != nil {
					t.Error(err)
				}
			}
		}(name)
	}
	var next [senders]int
	buffer := make([]byte, 1<<20)
	for left := senders * count; left > 0; left-- {
		got, _, err := server.ReadFrom(buffer)
		check(t, err)
		name := buffer[0]
		if !bytes.Equal(buffer[:got], bytes.Repeat([]byte{name, byte(next[name])}, size(next[name])/2)) {
			t.Fatalf("message %d of sender %d is wrong", next[name], name)
		}
		next[name]++
	}
}

func TestReadFromFailsOnceForAnUndeliveredMessage(t *testing.T) {
	conn, gone := listen(t), listen(t)
	check(t, gone.Close())
	check(t, conn.SetReportUndelivered(true))
	_, err := conn.WriteTo(nil, gone.LocalAddr())
	check(t, err)
	_, _, err = conn.ReadFrom(nil)
	expect(t, err, syscall.ECONNREFUSED, "no socket is bound to")
	var notice rds.Undelivered
	if !errors.As(err, &notice) || notice.To != gone.LocalAddr() {
		t.Fatalf("got %#v", notice)
	}
	check(t, conn.Flush())
}

func TestBadOptionsAreRefused(t *testing.T) {
	conn := listen(t)
	expect(t, conn.SetExpiry(-time.Second), syscall.EINVAL, "negative")
	expect(t, conn.SetExpiry(1000*time.Hour), syscall.EINVAL, "at most")
	expect(t, conn.SetWriteBuffer(-1), syscall.EINVAL, "-1")
	check(t, conn.SetWriteBuffer(4096))
	_, err := conn.WriteTo(make([]byte, 4097), conn.LocalAddr())
	expect(t, err, syscall.EMSGSIZE, "over the limit of 4096")
}
