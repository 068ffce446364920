/*
 * librdsd: Reliable Datagram Sockets (RDS) through the rdsd daemon.
 *
 * One socket reaches every peer. A message that a send accepts arrives once, whole, and in order
 * with the others from that socket to that destination, also through a restart of the daemon.
 *
 * Each rds_NAME() that has a namesake in libc takes its arguments, and fails as it does, with -1 and
 * errno. rds_last_error() then says why. All are thread-safe.
 *
 *     cc program.c $(pkg-config --cflags --libs rdsd)
 *
 * The manual is c.md, in share/doc/rdsd.
 */
#ifndef RDSD_H
#define RDSD_H

#include <netinet/in.h>
#include <stddef.h>
#include <stdint.h>
#include <sys/socket.h>
#include <sys/time.h>
#include <sys/types.h>

/* Linux's own options, control messages and ioctls. These have to come after <netinet/in.h>. */
#include <linux/rds.h>
#include <linux/sockios.h>

#ifdef __cplusplus
extern "C" {
#endif

/* rdsd's options at SOL_RDS. Each is an int, and 0 on a new socket. */

/* Nonzero for a notice of each message that expires, or finds no socket at an rdsd peer. */
#define RDSD_UNDELIVERED 0x52440001
/* Milliseconds within which each later message must be written to its peer, or else is discarded. */
#define RDSD_EXPIRY 0x52440002
/* Nonzero for a notice when a peer in use goes down, comes back or has lost its state. */
#define RDSD_PEER_NOTICES 0x52440003

/*
 * An asynchronous send, as in Oracle's kernel: rds_sendmsg() with this control message at SOL_RDS,
 * which holds a struct rdsd_async_send. If the message is discarded, RDSD_COMPLETED says so.
 */
#define RDSD_CMSG_ASYNC_SEND 10
/* In its flags: say so too when the peer's host has acknowledged the message. */
#define RDSD_SEND_NOTIFY_ME 0x100

struct rdsd_async_send {
	uint64_t token;
	uint64_t flags;
};

/* What rds_recv_any() has taken. Ignore a kind that you do not know: later releases may add some. */
enum rdsd_kind {
	/* A message from `address`. */
	RDSD_MESSAGE = 0,

	/* With RDSD_UNDELIVERED: a message to `address` was discarded. */
	RDSD_NO_SOCKET = 1,        /* No socket was at that port. */
	RDSD_EXPIRED = 2,          /* It never left this host. */
	RDSD_EXPIRED_IN_DOUBT = 3, /* It was written to a link that dropped, and may have arrived. */

	/* With RDSD_PEER_NOTICES: news of the host `address`, whose port is 0. */
	RDSD_PEER_DOWN = 4,
	RDSD_PEER_UP = 5,
	RDSD_PEER_LOST_STATE = 6, /* Its sockets are gone, with their unread messages. */

	/* The RDMA operation or asynchronous send with the token `value` has ended with `status`. */
	RDSD_COMPLETED = 7,
	/* With RDS_CONG_MONITOR: `value` has bit (port % 64) set for each port that has cleared. */
	RDSD_UNCONGESTED = 8
};

/* A message's sender, or a notice. Fields that the kind does not use are zero. */
struct rdsd_arrival {
	int kind;   /* An enum rdsd_kind. */
	int status; /* RDS_RDMA_SUCCESS, RDS_RDMA_CANCELED and so on. */
	uint64_t value;
	socklen_t address_len;
	union {
		struct sockaddr any;
		struct sockaddr_in v4;
		struct sockaddr_in6 v6;
	} address;
};

struct mmsghdr;
struct timespec;

/*
 * Makes a socket: rds_socket(AF_RDS, SOCK_SEQPACKET, 0). SOCK_NONBLOCK and SOCK_CLOEXEC may be added
 * to the type. The daemon is found through $RDSD_SOCKET, or else at /run/rdsd/rdsd.sock, or else it
 * is the user's own. ENETDOWN if none answers.
 *
 * The result is a real descriptor, for poll(), select(), epoll and fcntl(). Messages do not pass
 * through it, so never give it to libc's read(), write(), send() or recv().
 */
int rds_socket(int domain, int type, int protocol);

/*
 * Closes any descriptor. After a socket's last, the daemon goes on sending what it has accepted for
 * a minute, by default. libc's close() ends the socket too, but leaves its memory mapped and its
 * number known to this library.
 */
int rds_close(int fd);

/*
 * Another descriptor for the same socket. One from libc's dup(), exec or SCM_RIGHTS works as well,
 * but its first use has to ask the daemon. Never let libc's dup2() replace an RDS descriptor.
 */
int rds_dup(int fd);
int rds_dup2(int fd, int target);

/*
 * Binds to an IPv4 or IPv6 address that the daemon serves, which must be done before sending. There
 * is no wildcard address. Port 0 picks a free port. RDS has ports of its own, apart from TCP's.
 */
int rds_bind(int fd, const struct sockaddr *address, socklen_t address_len);

/* Sets the default destination. Nothing is dialled, and messages from others still arrive. */
int rds_connect(int fd, const struct sockaddr *address, socklen_t address_len);

int rds_getsockname(int fd, struct sockaddr *address, socklen_t *address_len);
int rds_getpeername(int fd, struct sockaddr *address, socklen_t *address_len);

/*
 * Each queues whole messages, of 0 to 1 MiB, and waits for room for up to SO_SNDTIMEO (ETIMEDOUT).
 * With MSG_DONTWAIT or O_NONBLOCK it fails instead: with EAGAIN if too much is unacknowledged by that
 * host, and with ENOBUFS if the destination port is congested.
 */
ssize_t rds_send(int fd, const void *buffer, size_t len, int flags);
ssize_t rds_sendto(int fd, const void *buffer, size_t len, int flags,
		   const struct sockaddr *address, socklen_t address_len);
ssize_t rds_sendmsg(int fd, const struct msghdr *message, int flags);
int rds_sendmmsg(int fd, struct mmsghdr *messages, unsigned int count, int flags);

/*
 * Waits until the peers' hosts have acknowledged all that was sent, or it has been discarded, for up
 * to SO_SNDTIMEO (ETIMEDOUT). It waits on a non-blocking socket too.
 */
int rds_flush(int fd);

/*
 * Each takes whole messages, and waits for one for up to SO_RCVTIMEO (ETIMEDOUT, not EAGAIN). What
 * does not fit is discarded. The flags are MSG_DONTWAIT, MSG_PEEK and MSG_TRUNC. To these calls, a
 * notice is an empty message whose address has length 0.
 */
ssize_t rds_recv(int fd, void *buffer, size_t len, int flags);
ssize_t rds_recvfrom(int fd, void *buffer, size_t len, int flags, struct sockaddr *address,
		     socklen_t *address_len);
ssize_t rds_recvmsg(int fd, struct msghdr *message, int flags);
int rds_recvmmsg(int fd, struct mmsghdr *messages, unsigned int count, int flags,
		 struct timespec *timeout);

/* As rds_recvfrom(), but it tells messages from notices in `arrival`. A notice has no bytes. */
ssize_t rds_recv_any(int fd, void *buffer, size_t len, int flags, struct rdsd_arrival *arrival);

/*
 * At SOL_SOCKET: SO_SNDTIMEO, SO_RCVTIMEO, SO_SNDBUF, SO_RCVBUF and the like.
 * At SOL_RDS: the RDSD_ options above, and Linux's. Setting RDS_CANCEL_SENT_TO to a sockaddr discards
 * the unacknowledged messages for that destination.
 */
int rds_setsockopt(int fd, int level, int option, const void *value, socklen_t len);
int rds_getsockopt(int fd, int level, int option, void *value, socklen_t *len);

/*
 * SIOCRDSSETTOS chooses the socket's lane, a uint8_t, before its first send, and SIOCRDSGETTOS reads
 * it. Each lane is a connection of its own, so that a backlog on one does not delay another.
 * FIONREAD gives the size of the next message. Other requests go to libc's ioctl().
 */
int rds_ioctl(int fd, unsigned long request, void *argument);

/*
 * Why this thread's latest failed call failed, such as "rds_sendto: the destination port is
 * congested", or "" if none has. The text is for people, and lasts until the thread's next call to
 * this library. errno is left alone.
 */
const char *rds_last_error(void);

#ifdef __cplusplus
}
#endif

#endif
