/*
 * Socket calls in the places where a preloaded library can go wrong: cancelled threads, signal
 * handlers, fork, vfork, and before main. Every case also passes on a kernel with RDS.
 *
 *   preload-hazards ADDRESS CASE
 */
#define _GNU_SOURCE
#include <arpa/inet.h>
#include <errno.h>
#include <fcntl.h>
#include <linux/rds.h>
#include <linux/seccomp.h>
#include <pthread.h>
#include <setjmp.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <sys/time.h>
#include <sys/wait.h>
#include <unistd.h>

#include "cases.h"

ssize_t __read_chk(int, void *, size_t, size_t);
ssize_t __recv_chk(int, void *, size_t, size_t, int);
ssize_t __recvfrom_chk(int, void *, size_t, size_t, int, struct sockaddr *, socklen_t *);

static struct sockaddr_in home = { .sin_family = AF_INET };
static atomic_int sleeper, cleanups, stop, rounds;
static int shared;

/* A socket that is connected to itself, over a transport that has congestion. */
static int open_at(struct sockaddr_in name)
{
	int fd = socket(AF_RDS, SOCK_SEQPACKET, 0), tcp = RDS_TRANS_TCP;
	CHECK(fd >= 0 && !setsockopt(fd, SOL_RDS, SO_RDS_TRANSPORT, &tcp, sizeof(tcp)));
	CHECK(!bind(fd, &name, sizeof(name)));
	name = name_of(fd);
	CHECK(!connect(fd, &name, sizeof(name)));
	return fd;
}

static void echo(int fd)
{
	char byte = 0;
	CHECK(send(fd, "e", 1, 0) == 1 && recv(fd, &byte, 1, 0) == 1 && byte == 'e');
}

static int mappings(void)
{
	FILE *maps = fopen("/proc/self/maps", "r");
	char line[512];
	int count = 0;
	while (fgets(line, sizeof(line), maps))
		count += strstr(line, "s 00000000 ") != NULL;
	fclose(maps);
	return count;
}

/* Closes the last descriptor, which must free the port and the memory. */
static void close_wholly(int fd, int mappings_without)
{
	struct sockaddr_in name = name_of(fd);
	CHECK(!close(fd) && mappings() == mappings_without && !close(open_at(name)));
}

static void succeeds(pid_t child)
{
	int status;
	CHECK(waitpid(child, &status, 0) == child && status == 0);
}

static void every(int microseconds, void (*handler)(int))
{
	struct itimerval timer = { { 0, microseconds }, { 0, microseconds } };
	signal(SIGALRM, handler);
	CHECK(!setitimer(ITIMER_REAL, &timer, NULL));
}

static void count_cleanup(void *unused)
{
	(void)unused;
	cleanups++;
}

enum call { READ, RECV, RECVMSG, SEND, POLLING };

static void *repeat_call(void *call)
{
	static char data[1000];
	struct iovec part = { data, sizeof(data) };
	struct msghdr header = { .msg_iov = &part, .msg_iovlen = 1 };
	pthread_cleanup_push(count_cleanup, NULL);
	sleeper = gettid();
	for (;;) {
		switch ((uintptr_t)call) {
		case READ: CHECK(read(shared, data, 1) >= 0); break;
		case RECV: CHECK(recv(shared, data, 1, 0) >= 0); break;
		case RECVMSG: CHECK(recvmsg(shared, &header, 0) >= 0); break;
		case SEND: CHECK(send(shared, data, sizeof(data), 0) >= 0); break;
		default: CHECK(recv(shared, data, 1, MSG_DONTWAIT) < 0);
		}
	}
	pthread_cleanup_pop(0);
}

static int is_asleep(int thread)
{
	char path[64], status[256] = "";
	sprintf(path, "/proc/self/task/%d/stat", thread);
	int fd = open(path, O_RDONLY);
	CHECK(read(fd, status, sizeof(status) - 1) > 0 && !close(fd));
	return strstr(status, ") S ") != NULL;
}

static pthread_t blocked_in(enum call call)
{
	pthread_t thread;
	sleeper = 0;
	CHECK(!pthread_create(&thread, NULL, repeat_call, (void *)call));
	while (!sleeper || (call != POLLING && !is_asleep(sleeper)))
		usleep(1000);
	return thread;
}

static void cancel(pthread_t thread)
{
	void *result;
	int before = cleanups;
	CHECK(!pthread_cancel(thread) && !pthread_join(thread, &result));
	CHECK(result == PTHREAD_CANCELED && cleanups == before + 1);
}

static void cancel_on_other_descriptors(void)
{
	for (enum call call = READ; call <= POLLING; call++) {
		int pair[2];
		CHECK(!socketpair(AF_UNIX, SOCK_STREAM, 0, pair));
		shared = pair[0];
		cancel(blocked_in(call));
	}
}

static void cancel_on_rds(void)
{
	struct timeval timeouts[] = { { 0, 0 }, { 600, 0 } };
	int before = mappings();
	for (size_t i = 0; i < COUNT(timeouts); i++) {
		for (enum call call = READ; call <= POLLING; call++) {
			shared = open_at(home);
			CHECK(!setsockopt(shared, SOL_SOCKET, SO_RCVTIMEO, &timeouts[i], sizeof(*timeouts)));
			cancel(blocked_in(call));
			if (call != SEND)
				echo(shared);
			close_wholly(shared, before);
		}
	}
}

static sigjmp_buf escape;

static void jump(int signal)
{
	(void)signal;
	siglongjmp(escape, 1);
}

static void *interrupt_when_asleep(void *thread)
{
	while (!is_asleep(getpid()))
		usleep(1000);
	CHECK(!pthread_kill((pthread_t)thread, SIGUSR1));
	return NULL;
}

/* The traditional way to put a time limit on a call. */
static void longjmp_from_recv(void)
{
	static pthread_t helper;
	int before = mappings();
	shared = open_at(home);
	signal(SIGUSR1, jump);
	for (rounds = 0; rounds < 10; rounds++) {
		if (!sigsetjmp(escape, 1)) {
			CHECK(!pthread_create(&helper, NULL, interrupt_when_asleep, (void *)pthread_self()));
			CHECK(recv(shared, NULL, 0, 0) == 999);
		}
		CHECK(!pthread_join(helper, NULL));
		echo(shared);
	}
	close_wholly(shared, before);
}

static void close_shared(int signal)
{
	(void)signal;
	close(shared);
}

/* The traditional way to end a server's loop. */
static void handler_closes_a_blocked_socket(void)
{
	pthread_t helper;
	int before = mappings();
	shared = open_at(home);
	signal(SIGUSR1, close_shared);
	CHECK(!pthread_create(&helper, NULL, interrupt_when_asleep, (void *)pthread_self()));
	CHECK(recv(shared, NULL, 0, 0) < 0 && errno == EBADF);
	CHECK(!pthread_join(helper, NULL) && mappings() == before);
}

static void use_a_new_socket(int signal)
{
	struct itimerval soon = { .it_value.tv_usec = 500 };
	int saved = errno, fd = open_at(home), copy = dup(fd);
	(void)signal;
	CHECK(!close(fd));
	echo(copy);
	CHECK(!close(copy) && !setitimer(ITIMER_REAL, &soon, NULL));
	rounds++;
	errno = saved;
}

static void *nothing(void *unused)
{
	return unused;
}

/* The handler interrupts malloc, and calls on another socket. */
static void sockets_in_a_signal_handler(void)
{
	pthread_t thread;
	char byte;
	/* malloc takes its lock only in a program that has had threads. */
	CHECK(!pthread_create(&thread, NULL, nothing, NULL) && !pthread_join(thread, NULL));
	shared = open_at(home);
	every(500, use_a_new_socket);
	while (rounds < 60) {
		void *volatile block = malloc(5000);
		free(block);
		CHECK(recv(shared, &byte, 1, MSG_DONTWAIT) < 0 && errno == EAGAIN);
	}
	every(0, SIG_IGN);
	echo(shared);
}

static void *churn(void *unused)
{
	while (!stop) {
		int fd = open_at(home);
		echo(fd);
		CHECK(!close(fd));
	}
	return unused;
}

static void fork_among_threads(void)
{
	pthread_t busy[2];
	shared = open_at(home);
	pthread_t blocked = blocked_in(RECV);
	for (size_t i = 0; i < COUNT(busy); i++)
		CHECK(!pthread_create(&busy[i], NULL, churn, NULL));
	for (int i = 0; i < 20; i++) {
		pid_t child = i % 2 ? fork() : _Fork();
		if (child == 0) {
			/* The thread that was blocked on it does not exist here. */
			int before = i % 2 ? mappings() : 0, pipes[2];
			CHECK(!pipe(pipes) && !close(shared) && (before == 0 || mappings() < before));
			CHECK(dup2(pipes[1], shared) == shared && write(shared, "", 1) == 1);
			int fd = open_at(home), copy = dup(fd);
			echo(copy);
			_exit(0);
		}
		succeeds(child);
	}
	stop = 1;
	for (size_t i = 0; i < COUNT(busy); i++)
		CHECK(!pthread_join(busy[i], NULL));
	cancel(blocked);
	echo(shared);
}

static void vfork_child_rearranges_descriptors(void)
{
	static int pipes[2], closed, replaced;
	char byte;
	closed = open_at(home), replaced = open_at(home);
	CHECK(!pipe(pipes));
	pid_t child = vfork();
	if (child == 0) {
		CHECK(dup2(pipes[1], replaced) == replaced && write(replaced, "c", 1) == 1);
		CHECK(dup2(closed, pipes[1]) == pipes[1] && !close(closed) && !close_range(3, ~0U, 0));
		_exit(0);
	}
	succeeds(child);
	CHECK(read(pipes[0], &byte, 1) == 1 && byte == 'c');
	CHECK(write(pipes[1], "p", 1) == 1 && read(pipes[0], &byte, 1) == 1 && byte == 'p');
	echo(closed);
	echo(replaced);
}

static void *hammer(void *unused)
{
	char data[64] = "";
	while (!stop) {
		send(shared, data, sizeof(data), MSG_DONTWAIT);
		recv(shared, data, sizeof(data), MSG_DONTWAIT);
	}
	return unused;
}

/* Each dup2 closes a socket that other threads are in the middle of using. */
static void close_under_other_threads(void)
{
	pthread_t threads[3];
	int before = mappings();
	shared = open_at(home);
	for (size_t i = 0; i < COUNT(threads); i++)
		CHECK(!pthread_create(&threads[i], NULL, hammer, NULL));
	for (int i = 0; i < 60; i++) {
		int fd = open_at(home);
		CHECK(dup2(fd, shared) == shared && !close(fd));
	}
	stop = 1;
	for (size_t i = 0; i < COUNT(threads); i++)
		CHECK(!pthread_join(threads[i], NULL));
	close_wholly(shared, before);
}

static void fortified_calls(void)
{
	struct rlimit no_core = { 0, 0 };
	struct sockaddr_in from;
	socklen_t len = sizeof(from);
	int fd = open_at(home), status;
	char data[4];
	for (int i = 0; i < 4; i++)
		CHECK(send(fd, "abc", 3, 0) == 3);
	CHECK(__read_chk(fd, data, 4, 4) == 3 && __recv_chk(fd, data, 4, 4, 0) == 3);
	CHECK(__recvfrom_chk(fd, data, 4, 4, 0, (struct sockaddr *)&from, &len) == 3);
	CHECK(from.sin_port == name_of(fd).sin_port);
	if (fork() == 0) {
		CHECK(!setrlimit(RLIMIT_CORE, &no_core));
		__recv_chk(fd, data, 5, 4, 0);
		_exit(0);
	}
	CHECK(wait(&status) > 0 && WIFSIGNALED(status) && WTERMSIG(status) == SIGABRT);
}

static void success_leaves_errno(void)
{
	errno = EDOM;
	int fd = open_at(home);
	echo(fd);
	CHECK(!close(dup(fd)) && !close(fd) && errno == EDOM);
}

static void impossible_pointers(void)
{
	volatile uintptr_t places[] = { 8, 1UL << 63, -4096UL, -1UL };
	int fd = open_at(home);
	for (size_t i = 0; i < COUNT(places); i++) {
		CHECK(send(fd, (void *)places[i], 4, 0) < 0 && errno == EFAULT);
		CHECK(sendmsg(fd, (void *)places[i], 0) < 0 && errno == EFAULT);
	}
	echo(fd);
}

/* Strict mode kills the process at any system call but read, write and exit. */
static void other_descriptors_need_no_system_call(void)
{
	int pipes[2];
	char byte;
	echo(open_at(home));
	CHECK(!pipe(pipes));
	pid_t child = fork();
	if (child == 0) {
		/* A process that has a filter already cannot have strict mode too. */
		CHECK(!prctl(PR_SET_SECCOMP, SECCOMP_MODE_STRICT) || prctl(PR_GET_SECCOMP) == 2);
		syscall(SYS_exit, write(pipes[1], "", 1) != 1 || read(pipes[0], &byte, 1) != 1);
	}
	succeeds(child);
}

enum { INHERITED = 40 };

/* This runs before the constructor of any library. */
static void before_everything(int argc, char **argv)
{
	if (argc == 2 && !strcmp(argv[1], "early")) {
		CHECK(write(1, "", 0) == 0);
		echo(INHERITED);
		_exit(0);
	}
}
__attribute__((section(".preinit_array"), used)) static void (*const early)(int, char **) =
	before_everything;

static void before_constructors(void)
{
	CHECK(dup2(open_at(home), INHERITED) == INHERITED);
	CHECK(!execl("/proc/self/exe", "preload-hazards", "early", NULL));
}

static const struct test_case cases[] = {
	CASE(cancel_on_other_descriptors),
	CASE(cancel_on_rds),
	CASE(longjmp_from_recv),
	CASE(handler_closes_a_blocked_socket),
	CASE(sockets_in_a_signal_handler),
	CASE(fork_among_threads),
	CASE(vfork_child_rearranges_descriptors),
	CASE(close_under_other_threads),
	CASE(fortified_calls),
	CASE(success_leaves_errno),
	CASE(impossible_pointers),
	CASE(other_descriptors_need_no_system_call),
	CASE(before_constructors),
};

int main(int argc, char **argv)
{
	for (size_t i = 0; i < COUNT(cases); i++) {
		if (argc == 1) {
			puts(cases[i].name);
		} else if (argc == 3 && !strcmp(argv[2], cases[i].name)) {
			CHECK(inet_pton(AF_INET, argv[1], &home.sin_addr) == 1);
			cases[i].run();
			return 0;
		}
	}
	if (argc != 1)
		fputs("usage: preload-hazards [ADDRESS CASE]\n", stderr);
	return argc == 1 ? 0 : 2;
}
