// What baseline.c measures, in Go: between two processes, with one call for each message.
//
//	usage: baseline rds|tcp lat|rate SIZE SECONDS
//
// TCP has no delay, and its reads are buffered. With rds, the second process takes its daemon from
// PEER_RDSD_SOCKET.
package main

import (
	"bufio"
	"encoding/binary"
	"fmt"
	"io"
	"log"
	"net"
	"os"
	"os/exec"
	"sort"
	"strconv"
	"time"

	"rdsd/rds"
)

// A link sends and receives whole messages.
type link struct {
	send, receive func(message []byte)
}

func check(err error) {
	if err != nil {
		log.Fatal(err)
	}
}

func must[T any](value T, err error) T {
	check(err)
	return value
}

// The parent has no address to go to. It calls start with its own, for the child.
func openRDS(parent string, start func(net.Addr)) link {
	var conn *rds.Conn
	var peer net.Addr
	if parent == "" {
		conn = must(rds.Listen("127.0.0.1:0"))
		start(conn.LocalAddr())
		peer = must(conn.Receive()).(rds.Message).From
	} else {
		conn = must(rds.ListenAt(os.Getenv("PEER_RDSD_SOCKET"), "127.0.0.2:0"))
		peer = must(rds.ResolveAddr(parent))
		must(conn.WriteTo(nil, peer))
	}
	check(conn.SetWriteBuffer(4 << 20))
	check(conn.SetReadBuffer(4 << 20))
	return link{
		send: func(message []byte) { must(conn.WriteTo(message, peer)) },
		receive: func(message []byte) {
			_, _, err := conn.ReadFrom(message)
			check(err)
		},
	}
}

func openTCP(parent string, start func(net.Addr)) link {
	var conn net.Conn
	if parent == "" {
		listener := must(net.Listen("tcp", "127.0.0.1:0"))
		start(listener.Addr())
		conn = must(listener.Accept())
	} else {
		conn = must(net.Dial("tcp", parent))
	}
	reader := bufio.NewReaderSize(conn, 256<<10)
	return link{
		send:    func(message []byte) { must(conn.Write(message)) },
		receive: func(message []byte) { must(io.ReadFull(reader, message)) },
	}
}

func roundTrip(l link, message []byte, length time.Duration) {
	var samples []float64
	for end := time.Now().Add(length); len(samples) == 0 || time.Now().Before(end); {
		start := time.Now()
		l.send(message)
		l.receive(message)
		samples = append(samples, time.Since(start).Seconds())
	}
	samples = samples[len(samples)/10:]
	sort.Float64s(samples)
	fmt.Printf("%.2f us\n", samples[len(samples)/2]*1e6)
}

// receiveFor receives from message *next on, and returns messages a second.
func receiveFor(l link, message []byte, length time.Duration, next *uint64) float64 {
	start, first := time.Now(), *next
	for time.Since(start) < length {
		for batch := (16 << 10) / len(message); batch >= 0; batch-- {
			if l.receive(message); binary.LittleEndian.Uint64(message) != *next {
				log.Fatalf("message %d is wrong", *next)
			}
			*next++
		}
	}
	return float64(*next-first) / time.Since(start).Seconds()
}

func main() {
	mode, test, parent := os.Args[1], os.Args[2], os.Getenv("BASELINE_PARENT")
	message := make([]byte, must(strconv.Atoi(os.Args[3])))
	length := must(time.ParseDuration(os.Args[4] + "s"))
	time.AfterFunc(length+10*time.Second, func() { log.Fatal("timed out") })

	child := exec.Command(must(os.Executable()), os.Args[1:]...)
	open := map[string]func(string, func(net.Addr)) link{"rds": openRDS, "tcp": openTCP}[mode]
	l := open(parent, func(own net.Addr) {
		child.Env, child.Stderr = append(os.Environ(), "BASELINE_PARENT="+own.String()), os.Stderr
		check(child.Start())
	})
	var number uint64
	for ; parent != ""; number++ {
		if test == "lat" {
			l.receive(message)
		}
		binary.LittleEndian.PutUint64(message, number)
		l.send(message)
	}
	if test == "lat" {
		roundTrip(l, message, length)
	} else {
		receiveFor(l, message, length/10, &number)
		fmt.Printf("%.0f msg/s\n", receiveFor(l, message, length*9/10, &number))
	}
	check(child.Process.Kill())
	child.Wait()
}
