package rds

import (
	"errors"
	"fmt"
	"os"
	"syscall"
)

// explained is a well-known error, such as an errno, with its cause in words.
type explained struct {
	kind error
	text string
}

func explain(kind error, format string, args ...any) error {
	return &explained{kind, fmt.Sprintf(format, args...)}
}

func (e *explained) Error() string { return e.text }
func (e *explained) Unwrap() error { return e.kind }

// Timeout lets a net.OpError see a deadline through it.
func (e *explained) Timeout() bool { return errors.Is(e.kind, os.ErrDeadlineExceeded) }

// errnos has the errno that is nearest to each code of a refusal.
var errnos = map[string]syscall.Errno{
	"address_in_use":     syscall.EADDRINUSE,
	"address_not_served": syscall.EADDRNOTAVAIL,
	"invalid":            syscall.EINVAL,
	"limit":              syscall.EDQUOT,
	"not_permitted":      syscall.EACCES,
	"resources":          syscall.ENOMEM,
	"too_large":          syscall.EMSGSIZE,
	"unknown_socket":     syscall.ECONNABORTED,
	"unreachable":        syscall.EHOSTUNREACH,
	"version":            syscall.EPROTONOSUPPORT,
}

// err is nil unless the reply is a refusal.
func (r *reply) err() error {
	if r.Reply != "refused" {
		return nil
	}
	errno, known := errnos[r.Code]
	if !known {
		errno = syscall.EIO
	}
	return explain(errno, "%s", r.Message)
}
