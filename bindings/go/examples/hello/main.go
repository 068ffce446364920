// Hello is a server and its client in one program. It needs a running rdsd.
//
//	usage: hello [ADDRESS]
package main

import (
	"bytes"
	"fmt"
	"log"
	"net"
	"os"
	"time"

	"rdsd/rds"
)

// serve works with any net.PacketConn.
func serve(server net.PacketConn) {
	buffer := make([]byte, 1<<20)
	for {
		count, sender, err := server.ReadFrom(buffer)
		if err != nil {
			return
		}
		if _, err := server.WriteTo(bytes.ToUpper(buffer[:count]), sender); err != nil {
			log.Print(err)
		}
	}
}

func run(host string) error {
	server, err := rds.Listen(net.JoinHostPort(host, "0"))
	if err != nil {
		return err
	}
	defer server.Close()
	go serve(server)

	client, err := rds.Listen(net.JoinHostPort(host, "0"))
	if err != nil {
		return err
	}
	defer client.Close()
	if err := client.SetDeadline(time.Now().Add(5 * time.Second)); err != nil {
		return err
	}
	if err := client.SetExpiry(2 * time.Second); err != nil {
		return err
	}
	if _, err := client.WriteTo([]byte("hello"), server.LocalAddr()); err != nil {
		return err
	}
	item, err := client.Receive()
	if err != nil {
		return err
	}
	if message, ok := item.(rds.Message); ok {
		fmt.Printf("the server says %s\n", message.Data)
	}
	return nil
}

func main() {
	host := "127.0.0.1"
	if len(os.Args) > 1 {
		host = os.Args[1]
	}
	if err := run(host); err != nil {
		log.Fatal(err)
	}
}
