// The Go library behind the commands of tests/e2e/languages/driver.rs.
package main

import (
	"bufio"
	"errors"
	"fmt"
	"log"
	"net"
	"os"
	"strconv"
	"strings"
	"syscall"
	"time"

	"rdsd/rds"
)

var (
	conn    *rds.Conn
	timeout = time.Hour
)

func must[T any](value T, err error) T {
	if err != nil {
		log.Fatal(err)
	}
	return value
}

func describe(item rds.Item) string {
	switch item := item.(type) {
	case rds.Message:
		return fmt.Sprintf("message %v %d %s", item.From.Addr(), item.From.Port(), item.Data)
	case rds.Undelivered:
		return fmt.Sprint(item.Cause, " ", item.To.Addr(), " ", item.To.Port())
	case rds.PeerChange:
		return fmt.Sprint(item.Change, " ", item.Address)
	}
	return fmt.Sprint(item)
}

func echo(conn net.PacketConn, count int) error {
	buffer := make([]byte, 1<<20)
	for ; count > 0; count-- {
		size, from, err := conn.ReadFrom(buffer)
		if err == nil {
			_, err = conn.WriteTo(buffer[:size], from)
		}
		if err != nil {
			return err
		}
	}
	return nil
}

func perform(words []string) (answer string, err error) {
	number := func(index int) int { return must(strconv.Atoi(words[index])) }
	millis := func() time.Duration { return time.Duration(number(1)) * time.Millisecond }
	address := func() rds.Addr { return must(rds.ResolveAddr(net.JoinHostPort(words[1], words[2]))) }
	if conn != nil {
		conn.SetDeadline(time.Now().Add(timeout))
	}
	switch words[0] {
	case "bind":
		if conn, err = rds.Listen(net.JoinHostPort(words[1], words[2])); err == nil {
			answer = fmt.Sprint(conn.LocalAddr().(rds.Addr).Port())
		}
	case "timeout":
		timeout = millis()
	case "tos":
		err = conn.SetTOS(uint8(number(1)))
	case "expiry":
		err = conn.SetExpiry(millis())
	case "buffers":
		if err = conn.SetWriteBuffer(number(1)); err == nil {
			err = conn.SetReadBuffer(number(1))
		}
	case "notices":
		if err = conn.SetReportUndelivered(true); err == nil {
			err = conn.SetPeerNotices(true)
		}
	case "send":
		_, err = conn.WriteTo([]byte(strings.Repeat("0", number(3)-len(words[4]))+words[4]), address())
	case "receive":
		var item rds.Item
		item, err = conn.Receive()
		answer = describe(item)
	case "echo":
		err = echo(conn, number(1))
	case "cancel":
		err = conn.Cancel(address())
	case "flush":
		err = conn.Flush()
	case "close":
		err = conn.Close()
	default:
		log.Fatal("no such command: ", words)
	}
	return answer, err
}

func main() {
	for lines := bufio.NewScanner(os.Stdin); lines.Scan(); {
		answer, err := perform(strings.Fields(lines.Text()))
		if err == nil {
			fmt.Println("ok", answer)
			continue
		}
		var errno syscall.Errno
		if errors.Is(err, os.ErrDeadlineExceeded) {
			errno = syscall.ETIMEDOUT
		}
		errors.As(err, &errno)
		fmt.Println("error", int(errno), err)
	}
}
