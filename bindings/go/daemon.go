package rds

import (
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"time"
)

const (
	// A daemon that takes longer than this over a new socket is stopped or stuck.
	openTimeout = 10 * time.Second
	// Linux charges a short write as nearly 1 KiB, so its default has room for under 300 of them.
	streamBuffer = 4 << 20
)

// A daemon is where an rdsd listens.
type daemon struct {
	path string
	// Anyone can make a folder in /tmp, so a daemon that is found by default must be this user's.
	mustBeOurs bool
}

func candidates(path string) []daemon {
	if path == "" {
		path = os.Getenv("RDSD_SOCKET")
	}
	if path != "" {
		if absolute, err := filepath.Abs(path); err == nil {
			path = absolute
		}
		return []daemon{{path: path}}
	}
	own := fmt.Sprintf("/tmp/rdsd-%d", os.Geteuid())
	if runtime := os.Getenv("XDG_RUNTIME_DIR"); runtime != "" {
		own = runtime + "/rdsd"
	}
	return []daemon{{path: "/run/rdsd/rdsd.sock"}, {path: own + "/rdsd.sock", mustBeOurs: true}}
}

func (d daemon) connect() (*net.UnixConn, error) {
	stream, err := net.DialUnix("unix", nil, &net.UnixAddr{Name: d.path})
	if err != nil {
		return nil, errors.Unwrap(err)
	}
	// It only helps speed, so a failure does not matter.
	stream.SetWriteBuffer(streamBuffer)
	if d.mustBeOurs {
		if err := checkOwner(stream); err != nil {
			stream.Close()
			return nil, err
		}
	}
	return stream, nil
}

func checkOwner(stream *net.UnixConn) error {
	raw, err := stream.SyscallConn()
	if err != nil {
		return err
	}
	var peer *syscall.Ucred
	if failed := raw.Control(func(fd uintptr) {
		peer, err = syscall.GetsockoptUcred(int(fd), syscall.SOL_SOCKET, syscall.SO_PEERCRED)
	}); failed != nil {
		return failed
	}
	if err == nil && peer.Uid != 0 && int(peer.Uid) != os.Geteuid() {
		return fmt.Errorf("it belongs to user %d", peer.Uid)
	}
	return err
}

// findDaemon connects to the daemon at path, or to the usual one.
func findDaemon(path string) (daemon, *net.UnixConn, error) {
	var failures []string
	for _, candidate := range candidates(path) {
		stream, err := candidate.connect()
		if err == nil {
			return candidate, stream, nil
		}
		failures = append(failures, fmt.Sprintf("%s (%v)", candidate.path, err))
	}
	tried := strings.Join(failures, " or ")
	return daemon{}, nil, explain(syscall.ENETDOWN, "cannot reach rdsd at %s; is it running?", tried)
}

// openSocket has the daemon bind a resumable socket. That lives for as long as some process holds
// the descriptor.
func openSocket(stream *net.UnixConn, addr Addr) (bound reply, descriptor int, err error) {
	stream.SetDeadline(time.Now().Add(openTimeout))
	defer stream.SetDeadline(time.Time{})
	// A daemon that turns a client away says why, and does not wait for its request. So a failure
	// here is left for the read to find.
	stream.Write(appendRequest(nil, request{"op": "plain", "bind": addr, "resumable": true}))
	bound, descriptor, err = readFirstReply(stream)
	switch {
	case errors.Is(err, os.ErrDeadlineExceeded):
		err = explain(os.ErrDeadlineExceeded, "rdsd did not answer within %v", openTimeout)
	case err != nil:
		err = explain(syscall.ECONNRESET, "rdsd did not answer: %v", err)
	case bound.err() != nil:
		err = bound.err()
	case bound.Window == 0:
		err = explain(syscall.EPROTONOSUPPORT, "the running rdsd is too old; upgrade it")
	case descriptor < 0:
		err = explain(syscall.EMFILE, "this process has no descriptor left for the socket")
	}
	if err != nil && descriptor >= 0 {
		syscall.Close(descriptor)
	}
	return bound, descriptor, err
}

// readFirstReply reads one frame and no more. The descriptor is -1 if none came with it.
func readFirstReply(stream *net.UnixConn) (first reply, descriptor int, err error) {
	head, control := make([]byte, headSize), make([]byte, syscall.CmsgSpace(4))
	count, controlSize, _, _, err := stream.ReadMsgUnix(head, control)
	if err != nil {
		return first, -1, err
	}
	descriptor = -1
	if passed, _ := syscall.ParseSocketControlMessage(control[:controlSize]); len(passed) > 0 {
		if descriptors, _ := syscall.ParseUnixRights(&passed[0]); len(descriptors) > 0 {
			descriptor = descriptors[0]
		}
	}
	if _, err = io.ReadFull(stream, head[count:]); err != nil {
		return first, descriptor, err
	}
	body := io.LimitReader(stream, int64(frameSize(head)-headSize))
	err = json.NewDecoder(body).Decode(&first)
	return first, descriptor, err
}
