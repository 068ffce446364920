/*
 * operations: the rate of RDMA reads or writes between two processes on loopback.
 *
 *   operations read|write SIZE SECONDS
 *
 * As in baseline.c, the two sides are at 127.0.0.1 and 127.0.0.2, each uses one
 * buffer throughout, the second takes its RDSD_SOCKET from PEER_RDSD_SOCKET, and
 * the first tenth of a run is warm-up. Up to 4 MiB or 256 operations are in
 * flight. Each is silent, and counts when its status arrives. At the end, the
 * bytes that were moved are checked.
 *
 * Build: cc -O2 -o operations operations.c
 */
#define _GNU_SOURCE
#include <arpa/inet.h>
#include <err.h>
#include <linux/rds.h>
#include <signal.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

#define CHECK(ok) do { if (!(ok)) err(1, "%s", #ok); } while (0)

enum { MAX_SIZE = 1 << 20, WINDOW_BYTES = 4 << 20, MAX_WINDOW = 256 };

struct owner {
	struct sockaddr_in address;
	rds_rdma_cookie_t cookie;
};

static char memory[MAX_SIZE] __attribute__((aligned(4096)));
static size_t size, in_flight;
static struct owner owner;
static int fd;

static double now(void)
{
	struct timespec t;

	clock_gettime(CLOCK_MONOTONIC, &t);
	return t.tv_sec + t.tv_nsec / 1e9;
}

static struct sockaddr_in open_socket(int host)
{
	struct sockaddr_in sin = { .sin_family = AF_INET,
				   .sin_addr.s_addr = htonl(INADDR_LOOPBACK + host) };
	socklen_t len = sizeof(sin);
	int bytes = WINDOW_BYTES;

	CHECK((fd = socket(AF_RDS, SOCK_SEQPACKET, 0)) >= 0);
	CHECK(!setsockopt(fd, SOL_SOCKET, SO_SNDBUFFORCE, &bytes, sizeof(bytes)));
	CHECK(!setsockopt(fd, SOL_SOCKET, SO_RCVBUFFORCE, &bytes, sizeof(bytes)));
	CHECK(!bind(fd, (struct sockaddr *)&sin, len));
	CHECK(!getsockname(fd, (struct sockaddr *)&sin, &len));
	return sin;
}

/* Registers the memory, names it on the pipe, and makes no further call. */
static void own(int pipe_end)
{
	struct rds_get_mr_args region = { .vec = { (uintptr_t)memory, size },
					  .cookie_addr = (uintptr_t)&owner.cookie };
	const char *daemon = getenv("PEER_RDSD_SOCKET");

	CHECK(!prctl(PR_SET_PDEATHSIG, SIGKILL));
	if (daemon)
		setenv("RDSD_SOCKET", daemon, 1);
	memset(memory, 'o', size);
	owner.address = open_socket(1);
	CHECK(!setsockopt(fd, SOL_RDS, RDS_GET_MR, &region, sizeof(region)));
	CHECK(write(pipe_end, &owner, sizeof(owner)) > 0);
	for (;;)
		pause();
}

static void start(bool writes)
{
	struct rds_iovec local = { (uintptr_t)memory, size };
	struct rds_rdma_args args = {
		.cookie = owner.cookie,
		.remote_vec = { 0, size },
		.local_vec_addr = (uintptr_t)&local,
		.nr_local = 1,
		.flags = RDS_RDMA_NOTIFY_ME | RDS_RDMA_SILENT | (writes ? RDS_RDMA_READWRITE : 0),
	};
	_Alignas(struct cmsghdr) char control[CMSG_SPACE(sizeof(args))];
	struct msghdr message = { .msg_name = &owner.address, .msg_namelen = sizeof(owner.address),
				  .msg_control = control, .msg_controllen = sizeof(control) };
	struct cmsghdr *cmsg = CMSG_FIRSTHDR(&message);

	*cmsg = (struct cmsghdr){ CMSG_LEN(sizeof(args)), SOL_RDS, RDS_CMSG_RDMA_ARGS };
	memcpy(CMSG_DATA(cmsg), &args, sizeof(args));
	CHECK(sendmsg(fd, &message, 0) == 0);
	in_flight++;
}

/* Waits for statuses, and returns how many came. */
static size_t collect(void)
{
	struct rds_rdma_notify notify;
	_Alignas(struct cmsghdr) char control[MAX_WINDOW * CMSG_SPACE(sizeof(notify))];
	struct msghdr message = { .msg_control = control, .msg_controllen = sizeof(control) };
	size_t count = 0;

	CHECK(recvmsg(fd, &message, 0) == 0);
	for (struct cmsghdr *c = CMSG_FIRSTHDR(&message); c; c = CMSG_NXTHDR(&message, c), count++) {
		memcpy(&notify, CMSG_DATA(c), sizeof(notify));
		if (c->cmsg_type != RDS_CMSG_RDMA_STATUS || notify.status != RDS_RDMA_SUCCESS)
			errx(1, "an operation failed");
	}
	in_flight -= count;
	return count;
}

/* Returns operations per second. */
static double run_for(double seconds, bool writes)
{
	double begun = now(), elapsed;
	size_t ended = 0;

	do {
		while (in_flight < MAX_WINDOW && (in_flight + 1) * size <= WINDOW_BYTES)
			start(writes);
		ended += collect();
	} while ((elapsed = now() - begun) < seconds);
	return ended / elapsed;
}

int main(int argc, char **argv)
{
	if (argc != 4 || (strcmp(argv[1], "read") && strcmp(argv[1], "write")))
		errx(2, "usage: operations read|write SIZE SECONDS");
	bool writes = !strcmp(argv[1], "write");
	double seconds = atof(argv[3]), rate;
	int pipefd[2];
	pid_t child;

	size = strtoul(argv[2], NULL, 10);
	if (size < 1 || size > MAX_SIZE || !(seconds > 0 && seconds <= 60))
		errx(2, "SIZE is 1 to %d bytes, SECONDS above 0 and at most 60", MAX_SIZE);
	CHECK(!pipe(pipefd) && (child = fork()) >= 0);
	if (!child)
		own(pipefd[1]);
	alarm(seconds + 10);
	memset(memory, 'i', size);
	open_socket(0);
	CHECK(read(pipefd[0], &owner, sizeof(owner)) == sizeof(owner));
	run_for(seconds * 0.1, writes);
	rate = run_for(seconds * 0.9, writes);

	if (writes) {
		memset(memory, 0, size);
		start(false);
	}
	while (in_flight)
		collect();
	for (size_t i = 0; i < size; i++)
		if (memory[i] != (writes ? 'i' : 'o'))
			errx(1, "byte %zu is wrong", i);
	printf("%.0f operations/s\n", rate);
	kill(child, SIGKILL);
	waitpid(child, NULL, 0);
	return 0;
}
