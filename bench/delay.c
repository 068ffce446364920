/*
 * Preloaded to slow a send path down on purpose, which shows that the benchmark notices.
 * Each send(), sendmsg() and vmsplice() first spins for DELAY_NS nanoseconds.
 */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <fcntl.h>
#include <stdlib.h>
#include <sys/socket.h>
#include <time.h>

static long delay_ns;
static ssize_t (*next_send)(int, const void *, size_t, int);
static ssize_t (*next_sendmsg)(int, const struct msghdr *, int);
static ssize_t (*next_vmsplice)(int, const struct iovec *, size_t, unsigned);

__attribute__((constructor)) static void start(void)
{
	const char *text = getenv("DELAY_NS");

	delay_ns = text ? atol(text) : 0;
	next_send = dlsym(RTLD_NEXT, "send");
	next_sendmsg = dlsym(RTLD_NEXT, "sendmsg");
	next_vmsplice = dlsym(RTLD_NEXT, "vmsplice");
}

static long long now_ns(void)
{
	struct timespec t;

	clock_gettime(CLOCK_MONOTONIC, &t);
	return t.tv_sec * 1000000000LL + t.tv_nsec;
}

static void delay(void)
{
	for (long long end = now_ns() + delay_ns; now_ns() < end;)
		;
}

ssize_t send(int fd, const void *data, size_t length, int flags)
{
	delay();
	return next_send(fd, data, length, flags);
}

ssize_t sendmsg(int fd, const struct msghdr *message, int flags)
{
	delay();
	return next_sendmsg(fd, message, flags);
}

ssize_t vmsplice(int fd, const struct iovec *parts, size_t count, unsigned flags)
{
	delay();
	return next_vmsplice(fd, parts, count, flags);
}
