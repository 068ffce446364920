/*
 * The C library, one case at a time. Without arguments it lists them.
 *   library ADDRESS ABSENT_PEER CASE
 *   library ADDRESS PEER watch          sends in lane 8, and prints each notice's kind
 */
#define _GNU_SOURCE
#include <fcntl.h>
#include <poll.h>
#include <pthread.h>
#include <rdsd.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/ioctl.h>
#include <sys/wait.h>

#define getsockname(fd, name, len) rds_getsockname(fd, (struct sockaddr *)(name), len)
#include "cases.h"

#define ADDRESS(name) (struct sockaddr *)&(name), sizeof(name)
#define FAILS(call, error, words) \
	do { \
		long result = (call); \
		int wrong = result != -1 || !strstr(rds_last_error(), words) || errno != (error); \
		if (wrong) \
			dprintf(2, "%s gave %ld, \"%s\"\n", #call, result, rds_last_error()); \
		CHECK(!wrong); \
	} while (0)

static char **arguments;
static struct sockaddr_in here = { .sin_family = AF_INET }, peer = { .sin_family = AF_INET };
static char buffer[1 << 20];

static void set(int fd, int level, int option, int value)
{
	CHECK(!rds_setsockopt(fd, level, option, &value, sizeof(value)));
}

static void set_timeout(int fd, int option, int ms)
{
	struct timeval time = { ms / 1000, ms % 1000 * 1000 };
	CHECK(!rds_setsockopt(fd, SOL_SOCKET, option, &time, sizeof(time)));
}

/* A socket whose default destination is itself. */
static int looped(void)
{
	int fd = rds_socket(AF_RDS, SOCK_SEQPACKET, 0);
	CHECK(!rds_bind(fd, ADDRESS(here)));
	struct sockaddr_in name = name_of(fd);
	CHECK(!rds_connect(fd, ADDRESS(name)));
	return fd;
}

static void passes(int from, int to, const char *text)
{
	ssize_t len = strlen(text);
	CHECK(rds_send(from, text, len, 0) == len);
	CHECK(rds_recv(to, buffer, sizeof(buffer), 0) == len && !memcmp(buffer, text, len));
}

static struct rdsd_arrival notice(int fd, int kind)
{
	struct rdsd_arrival arrival;
	CHECK(rds_recv_any(fd, buffer, sizeof(buffer), 0, &arrival) == 0 && arrival.kind == kind);
	return arrival;
}

static int names(struct rdsd_arrival arrival, struct sockaddr_in name)
{
	return arrival.address_len == sizeof(name) && !memcmp(&arrival.address, &name, sizeof(name));
}

static void every_form_of_send_and_receive(void)
{
	int fd = looped(), next;
	struct sockaddr_in own = name_of(fd), name;
	socklen_t len = sizeof(name);
	CHECK(!rds_getpeername(fd, (struct sockaddr *)&name, &len) && name.sin_port == own.sin_port);

	struct iovec parts[] = { { "ab", 2 }, { "cde", 3 } }, into[] = { { buffer, 8 }, { buffer + 8, 8 } };
	struct mmsghdr out[2] = { 0 }, in[2] = { 0 };
	for (int n = 0; n < 2; n++) {
		out[n].msg_hdr = (struct msghdr){ .msg_iov = parts + n, .msg_iovlen = 2 - n };
		in[n].msg_hdr = (struct msghdr){ .msg_iov = into + n, .msg_iovlen = 1 };
	}
	CHECK(rds_sendmmsg(fd, out, 2, 0) == 2 && rds_recvmmsg(fd, in, 2, 0, NULL) == 2);
	CHECK(in[0].msg_len == 5 && in[1].msg_len == 3 && !strcmp(buffer + 8, "cde"));

	struct rdsd_arrival arrival;
	CHECK(rds_sendmsg(fd, &out[0].msg_hdr, 0) == 5 && !rds_flush(fd));
	CHECK(rds_recv_any(fd, NULL, 0, MSG_PEEK | MSG_TRUNC, &arrival) == 5);
	CHECK(arrival.kind == RDSD_MESSAGE && names(arrival, own));
	CHECK(!rds_ioctl(fd, FIONREAD, &next) && next == 5);
	FAILS(rds_recv_any(fd, buffer, 8, 0, NULL), EFAULT, "rds_recv_any: Bad address");
	FAILS(rds_recv_any(fd, NULL, 8, 0, &arrival), EFAULT, "rds_recv_any: Bad address");
	CHECK(rds_recvmsg(fd, &in[1].msg_hdr, 0) == 5 && !strcmp(buffer + 8, "abcde"));

	CHECK(rds_send(fd, NULL, 0, 0) == 0 && names(notice(fd, RDSD_MESSAGE), own));
}

static void errors_name_their_cause(void)
{
	CHECK(!*rds_last_error());
	FAILS(rds_socket(AF_INET, SOCK_SEQPACKET, 0), EAFNOSUPPORT, "must be AF_RDS");
	FAILS(rds_socket(AF_RDS, SOCK_DGRAM, 0), ESOCKTNOSUPPORT, "SOCK_SEQPACKET");
	FAILS(rds_send(-1, "", 0, 0), EBADF, "rds_send: descriptor -1 is not open");
	FAILS(rds_bind(2, ADDRESS(here)), ENOTSOCK, "descriptor 2 is not an RDS socket");
	FAILS(rds_close(999), EBADF, "rds_close: Bad file descriptor");

	int first = looped(), fd = rds_socket(AF_RDS, SOCK_SEQPACKET | SOCK_NONBLOCK, 0), minus = -1;
	struct sockaddr_in taken = name_of(first), wildcard = { .sin_family = AF_INET };
	FAILS(rds_sendto(fd, "", 0, 0, ADDRESS(taken)), ENOTCONN, "not bound");
	FAILS(rds_bind(fd, ADDRESS(wildcard)), EINVAL, "no wildcard");
	FAILS(rds_bind(fd, ADDRESS(peer)), EADDRNOTAVAIL, arguments[2]);
	FAILS(rds_bind(fd, ADDRESS(taken)), EADDRINUSE, arguments[1]);
	FAILS(rds_bind(first, ADDRESS(here)), EINVAL, "already bound");
	FAILS(rds_recv(fd, buffer, 1, 0), EAGAIN, "rds_recv: no message is waiting");
	FAILS(rds_send(first, buffer, sizeof(buffer) + 1, 0), EMSGSIZE, "1048577 bytes");
	FAILS(rds_setsockopt(fd, SOL_RDS, 99, &minus, 4), ENOPROTOOPT, "no option 99");
	FAILS(rds_setsockopt(fd, SOL_RDS, RDSD_EXPIRY, &minus, 4), EINVAL, "negative");

	/* The text outlasts a success, and an earlier cause is not given for a later failure. */
	passes(first, first, "x");
	CHECK(strstr(rds_last_error(), "negative"));
	FAILS(rds_ioctl(first, SIOCRDSSETTOS, "\1"), EINVAL, "once the socket has sent");
	FAILS(rds_getsockopt(fd, SOL_RDS, RDSD_EXPIRY, buffer, &(socklen_t){ 1 }), EINVAL, "Invalid");
}

static void a_missing_daemon_is_named_in_one_bounded_line(void)
{
	setenv("RDSD_SOCKET", "/nonexistent/\033[2J\n", 1);
	FAILS(rds_socket(AF_RDS, SOCK_SEQPACKET, 0), ENETDOWN, "cannot reach rdsd: tried /nonexistent/");
	CHECK(!strpbrk(rds_last_error(), "\033\n"));
	setenv("RDSD_SOCKET", memset(buffer, 'x', 5000), 1);
	FAILS(rds_socket(AF_RDS, SOCK_SEQPACKET, 0), ENETDOWN, "xxxx");
	CHECK(strlen(rds_last_error()) == 511);
}

static void *fail_elsewhere(void *unused)
{
	CHECK(!*rds_last_error());
	FAILS(rds_flush(-1), EBADF, "rds_flush");
	return unused;
}

static void each_thread_has_its_own_last_error(void)
{
	pthread_t thread;
	FAILS(rds_dup(-1), EBADF, "rds_dup");
	CHECK(!pthread_create(&thread, NULL, fail_elsewhere, NULL) && !pthread_join(thread, NULL));
	CHECK(strstr(rds_last_error(), "rds_dup"));
}

static void timeouts_and_cancelling(void)
{
	int fd = looped();
	set_timeout(fd, SO_RCVTIMEO, 10);
	set_timeout(fd, SO_SNDTIMEO, 10);
	FAILS(rds_recv(fd, buffer, 1, 0), ETIMEDOUT, "the receive timed out");
	CHECK(rds_sendto(fd, buffer, sizeof(buffer), 0, ADDRESS(peer)) == sizeof(buffer));
	FAILS(rds_sendto(fd, "x", 1, MSG_DONTWAIT, ADDRESS(peer)), EAGAIN, "the send buffer is full");
	FAILS(rds_sendto(fd, "x", 1, 0, ADDRESS(peer)), ETIMEDOUT, "the send timed out");
	FAILS(rds_flush(fd), ETIMEDOUT, "rds_flush");
	set_timeout(fd, SO_SNDTIMEO, 0);
	CHECK(!rds_setsockopt(fd, SOL_RDS, RDS_CANCEL_SENT_TO, &peer, sizeof(peer)) && !rds_flush(fd));
}

static void undelivered_messages(void)
{
	int fd = looped();
	struct sockaddr_in nobody = here;
	nobody.sin_port = htons(9);
	set(fd, SOL_RDS, RDSD_UNDELIVERED, 1);
	CHECK(rds_sendto(fd, "x", 1, 0, ADDRESS(nobody)) == 1 && names(notice(fd, RDSD_NO_SOCKET), nobody));
	set(fd, SOL_RDS, RDSD_EXPIRY, 5);
	CHECK(rds_sendto(fd, "x", 1, 0, ADDRESS(peer)) == 1 && names(notice(fd, RDSD_EXPIRED), peer));
}

static void completions(void)
{
	int fd = looped();
	struct {
		struct cmsghdr header;
		struct rdsd_async_send send;
	} control = { { sizeof(control), SOL_RDS, RDSD_CMSG_ASYNC_SEND }, { 77, RDSD_SEND_NOTIFY_ME } };
	struct msghdr message = { &peer, sizeof(peer), NULL, 0, &control, sizeof(control), 0 };
	CHECK(rds_sendmsg(fd, &message, 0) == 0);
	CHECK(!rds_setsockopt(fd, SOL_RDS, RDS_CANCEL_SENT_TO, &peer, sizeof(peer)));
	struct rdsd_arrival arrival = notice(fd, RDSD_COMPLETED);
	CHECK(arrival.value == 77 && arrival.status == RDS_RDMA_CANCELED && names(arrival, peer));

	struct sockaddr_in reader = name_of(looped());
	message.msg_name = &reader;
	CHECK(rds_sendmsg(fd, &message, 0) == 0 && notice(fd, RDSD_COMPLETED).status == RDS_RDMA_SUCCESS);
}

static void congestion(void)
{
	int fd = looped(), reader = looped();
	struct sockaddr_in to = name_of(reader);
	set(reader, SOL_SOCKET, SO_RCVBUF, 4096);
	set(fd, SOL_RDS, RDS_CONG_MONITOR, 1);
	while (rds_sendto(fd, buffer, 4096, MSG_DONTWAIT, ADDRESS(to)) > 0)
		CHECK(!rds_flush(fd));
	CHECK(errno == ENOBUFS && strstr(rds_last_error(), "congested"));
	while (rds_recv(reader, buffer, 1, MSG_DONTWAIT) > 0)
		;
	CHECK(notice(fd, RDSD_UNCONGESTED).value >> ntohs(to.sin_port) % 64 & 1);
}

static void poll_epoll_and_fcntl(void)
{
	int fd = looped(), set = epoll_create1(0);
	struct epoll_event event = { .events = EPOLLIN };
	struct pollfd wanted = { fd, POLLIN | POLLOUT, 0 };
	CHECK(!epoll_ctl(set, EPOLL_CTL_ADD, fd, &event) && !fcntl(fd, F_SETFL, O_NONBLOCK));
	for (int round = 0; round < 3; round++) {
		CHECK(poll(&wanted, 1, 0) == 1 && wanted.revents == POLLOUT);
		FAILS(rds_recv(fd, buffer, 1, 0), EAGAIN, "no message");
		CHECK(rds_send(fd, "x", 1, 0) == 1 && epoll_wait(set, &event, 1, -1) == 1);
		CHECK(rds_recv(fd, buffer, 1, 0) == 1);
	}
	CHECK(!rds_ioctl(fd, FIONBIO, &(int){ 0 }) && !(fcntl(fd, F_GETFL) & O_NONBLOCK));
}

static void copies_of_a_descriptor(void)
{
	int fd = looped(), own = rds_dup(fd), libcs = dup(fd), other = looped();
	passes(own, libcs, "from either dup");
	CHECK(rds_dup2(fd, other) == other && !rds_close(fd) && !rds_close(own));
	passes(other, libcs, "after the first has closed");
	FAILS(rds_send(fd, "", 0, 0), EBADF, "not open");
}

static void libcs_close_frees_the_port_and_the_number(void)
{
	int fd = looped();
	struct sockaddr_in name = name_of(fd);
	CHECK(!close(fd) && rds_socket(AF_RDS, SOCK_SEQPACKET, 0) == fd);
	CHECK(!rds_bind(fd, ADDRESS(name)) && !rds_connect(fd, ADDRESS(name)));
	passes(fd, fd, "the new socket");
	CHECK(!close(fd) && open("/dev/null", O_RDONLY) == fd);
	FAILS(rds_connect(fd, ADDRESS(name)), ENOTSOCK, "not an RDS socket");
}

static void fork_and_exec(void)
{
	int fd = looped(), status;
	CHECK(dup2(fd, 100) == 100);
	if (!fork()) {
		CHECK(rds_send(fd, "f", 1, 0) == 1 && !rds_close(fd));
		CHECK(execl(arguments[0], arguments[0], arguments[1], arguments[2], "inherit", NULL) != -1);
	}
	CHECK(wait(&status) > 0 && status == 0);
	CHECK(rds_recv(fd, buffer, 1, 0) == 1 && rds_recv(fd, buffer + 1, 1, 0) == 1);
	CHECK(!strcmp(buffer, "fe"));
}

static void *receive_for_ever(void *fd)
{
	for (;;)
		CHECK(rds_recv(*(int *)fd, buffer, 1, 0) == 1 && rds_send(((int *)fd)[1], "", 0, 0) == 0);
	return NULL;
}

static void a_blocked_thread_can_be_cancelled(void)
{
	int fds[] = { looped(), looped() };
	pthread_t thread;
	void *result;
	CHECK(!pthread_create(&thread, NULL, receive_for_ever, fds));
	CHECK(rds_send(fds[0], "x", 1, 0) == 1 && rds_recv(fds[1], NULL, 0, 0) == 0);
	/* Usually it is asleep by then. If not, it is cancelled on its way there. */
	usleep(20000);
	CHECK(!pthread_cancel(thread) && !pthread_join(thread, &result) && result == PTHREAD_CANCELED);
	passes(fds[0], fds[0], "the socket still works");
}

static void ignore(int signal)
{
	(void)signal;
}

static void a_signal_interrupts_a_wait(void)
{
	int fd = looped();
	struct itimerval often = { { 0, 5000 }, { 0, 5000 } };
	CHECK(!sigaction(SIGALRM, &(struct sigaction){ .sa_handler = ignore }, NULL));
	CHECK(!setitimer(ITIMER_REAL, &often, NULL));
	FAILS(rds_recv(fd, buffer, 1, 0), EINTR, "interrupted");
}

static void watch(void)
{
	static const char *const kinds[] = { [RDSD_PEER_DOWN] = "down", [RDSD_PEER_UP] = "up",
					     [RDSD_PEER_LOST_STATE] = "lost state" };
	int fd = looped();
	uint8_t lane = 8, read_back;
	CHECK(!rds_ioctl(fd, SIOCRDSSETTOS, &lane));
	CHECK(!rds_ioctl(fd, SIOCRDSGETTOS, &read_back) && read_back == lane);
	set(fd, SOL_RDS, RDSD_PEER_NOTICES, 1);
	for (struct rdsd_arrival arrival;;) {
		CHECK(rds_sendto(fd, "x", 1, 0, ADDRESS(peer)) == 1);
		CHECK(rds_recv_any(fd, NULL, 0, 0, &arrival) == 0);
		CHECK(arrival.kind >= RDSD_PEER_DOWN && arrival.kind <= RDSD_PEER_LOST_STATE);
		dprintf(1, "%s is %s\n", inet_ntoa(arrival.address.v4.sin_addr), kinds[arrival.kind]);
	}
}

static const struct test_case cases[] = {
	CASE(every_form_of_send_and_receive),
	CASE(errors_name_their_cause),
	CASE(a_missing_daemon_is_named_in_one_bounded_line),
	CASE(each_thread_has_its_own_last_error),
	CASE(timeouts_and_cancelling),
	CASE(undelivered_messages),
	CASE(completions),
	CASE(congestion),
	CASE(poll_epoll_and_fcntl),
	CASE(copies_of_a_descriptor),
	CASE(libcs_close_frees_the_port_and_the_number),
	CASE(fork_and_exec),
	CASE(a_blocked_thread_can_be_cancelled),
	CASE(a_signal_interrupts_a_wait),
};

int main(int argc, char **argv)
{
	if (argc != 4) {
		for (size_t n = 0; n < COUNT(cases); n++)
			puts(cases[n].name);
		return 0;
	}
	arguments = argv;
	peer.sin_port = htons(4000);
	CHECK(inet_aton(argv[1], &here.sin_addr) && inet_aton(argv[2], &peer.sin_addr));
	if (!strcmp(argv[3], "inherit"))
		return rds_send(100, "e", 1, 0) != 1;
	if (!strcmp(argv[3], "watch"))
		watch();
	for (size_t n = 0; n < COUNT(cases); n++)
		if (!strcmp(argv[3], cases[n].name))
			return cases[n].run(), 0;
	return 2;
}
