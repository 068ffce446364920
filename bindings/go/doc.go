// Package rds sends reliable, ordered datagrams to any number of peers, through the RDS daemon
// rdsd. It needs Linux, and no cgo.
//
//	conn, err := rds.Listen("127.0.0.1:0")
//	if err != nil {
//		return err
//	}
//	defer conn.Close()
//	server, err := rds.ResolveAddr("127.0.0.1:4000")
//	if err != nil {
//		return err
//	}
//	_, err = conn.WriteTo([]byte("hello"), server)
//
// A [Conn] is a [net.PacketConn]. It outlives a restart of the daemon, and loses nothing in it.
//
// Errors are [net.OpError] values whose text names the cause. Test them with [errors.Is], against
// [os.ErrDeadlineExceeded], [net.ErrClosed] or an errno such as [syscall.EADDRINUSE].
package rds
