/*
 * One socket among threads and processes, once its locks are biased to one of them; and the calls
 * that take many messages at once.
 *
 *   shared-socket ADDRESS CASE
 *
 * A buffer with no pages stops a call in the middle of its copy, where it holds the lock.
 */
#define _GNU_SOURCE
#include <arpa/inet.h>
#include <errno.h>
#include <fcntl.h>
#include <linux/rds.h>
#include <poll.h>
#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#include "cases.h"

enum { STREAK = 600, WORKERS = 3, ROUNDS = 12, PAGE = 4096, INHERITED = 99, BATCH = 100 };

static struct sockaddr_in home = { .sin_family = AF_INET };
static int fd, other;
static char *hole;
static struct {
	atomic_int stuck, released;
	atomic_char seen[WORKERS][ROUNDS * STREAK];
} *board;

/* A socket that is connected to itself. */
static int open_socket(void)
{
	int new = socket(AF_RDS, SOCK_SEQPACKET, 0);
	CHECK(new >= 0 && !bind(new, &home, sizeof(home)));
	struct sockaddr_in name = name_of(new);
	CHECK(!connect(new, &name, sizeof(name)));
	return new;
}

static void echo(int socket, int count)
{
	for (int i = 0; i < count; i++)
		CHECK(send(socket, &i, sizeof(i), 0) == sizeof(i));
	for (int i = 0, got; i < count; i++)
		CHECK(recv(socket, &got, sizeof(got), 0) == sizeof(got) && got == i);
}

static int status_of(pid_t child)
{
	int status;
	CHECK(waitpid(child, &status, 0) == child);
	return status;
}

/* Sends and receives in bursts that are long enough to earn the bias. The first worker starts alone. */
static void *work(void *number)
{
	int message[2] = { (intptr_t)number }, got[2], last[WORKERS] = { 0 };

	usleep(message[0] ? 3000 : 0);
	for (int round = 0; round < ROUNDS; round++) {
		for (int i = 0; i < STREAK; i++, message[1]++)
			CHECK(send(fd, message, sizeof(message), 0) == sizeof(message));
		for (int i = 0; i < STREAK; i++) {
			CHECK(recv(fd, got, sizeof(got), 0) == sizeof(got) && got[1] >= last[got[0]]);
			CHECK(!board->seen[got[0]][last[got[0]] = got[1]]++);
		}
	}
	return NULL;
}

static void threads_take_turns(void)
{
	pthread_t threads[WORKERS];

	for (intptr_t i = 0; i < WORKERS; i++)
		CHECK(!pthread_create(&threads[i], NULL, work, (void *)i));
	for (int i = 0; i < WORKERS; i++)
		CHECK(!pthread_join(threads[i], NULL));
}

/* Each child has a copy of the owner's thread, and must not take itself for that. */
static void children_of_the_owner_take_turns(void)
{
	pid_t children[WORKERS];

	echo(fd, STREAK);
	for (intptr_t i = 1; i < WORKERS; i++)
		if (!(children[i] = fork()))
			_exit(work((void *)i) != NULL);
	work(0);
	for (int i = 1; i < WORKERS; i++)
		CHECK(status_of(children[i]) == 0);
}

/* A child that owns both locks, and faults with one of them held. */
static pid_t fault_inside(int sending, void (*handler)(int))
{
	pid_t child = fork();

	if (child)
		return child;
	signal(SIGSEGV, handler);
	echo(fd, STREAK);
	if (sending) {
		CHECK(send(fd, hole, 4, 0) == 4);
	} else {
		CHECK(send(fd, "left", 4, 0) == 4);
		CHECK(poll(&(struct pollfd){ fd, POLLIN, 0 }, 1, -1) == 1 && recv(fd, hole, 4, 0) == 4);
	}
	_exit(0);
}

static void use_sockets_and_exit(int signal)
{
	CHECK(send(fd, "x", 1, 0) == -1 && errno == EINTR);
	echo(other, STREAK);
	_exit(signal);
}

static void owner_dies_inside(void)
{
	char got[4];

	CHECK(WTERMSIG(status_of(fault_inside(1, SIG_DFL))) == SIGSEGV);
	echo(fd, STREAK);
	fd = open_socket();
	CHECK(WTERMSIG(status_of(fault_inside(0, SIG_DFL))) == SIGSEGV);
	CHECK(recv(fd, got, sizeof(got), 0) == 4 && !memcmp(got, "left", 4));
	fd = open_socket();
	other = open_socket();
	CHECK(WEXITSTATUS(status_of(fault_inside(1, use_sockets_and_exit))) == SIGSEGV);
	echo(fd, STREAK);
}

static void linger(int signal)
{
	(void)signal;
	board->stuck = 1;
	usleep(200000);
	board->released = 1;
	CHECK(!mprotect(hole, PAGE, PROT_READ));
}

static pid_t linger_inside(void)
{
	pid_t owner = fault_inside(1, linger);

	while (!board->stuck)
		usleep(1000);
	return owner;
}

static void others_wait_for_the_owner(void)
{
	pid_t owner = linger_inside();
	char got[8];

	CHECK(send(fd, "later", 5, 0) == 5 && board->released && status_of(owner) == 0);
	CHECK(recv(fd, got, sizeof(got), 0) == 4 && recv(fd, got, sizeof(got), 0) == 5);
}

/*
 * Sends "later" from a new program, and returns its errno. It may have another release's library,
 * which SUCCESSOR_PRELOAD names.
 */
static int send_after_exec(void)
{
	pid_t successor = fork();

	if (!successor) {
		if (getenv("SUCCESSOR_PRELOAD"))
			setenv("LD_PRELOAD", getenv("SUCCESSOR_PRELOAD"), 1);
		CHECK(dup2(fd, INHERITED) == INHERITED);
		CHECK(!execl("/proc/self/exe", "shared-socket", "successor", NULL));
	}
	int status = status_of(successor);
	CHECK(WIFEXITED(status));
	return WEXITSTATUS(status);
}

static void a_new_program_waits_for_the_owner(void)
{
	pid_t owner = linger_inside();
	char got[8];

	CHECK(send_after_exec() == 0 && board->released && status_of(owner) == 0);
	CHECK(recv(fd, got, sizeof(got), 0) == 4 && recv(fd, got, sizeof(got), 0) == 5);
}

static void stop(int signal)
{
	(void)signal;
	raise(SIGSTOP);
}

static void await_stop(pid_t child)
{
	int status;
	CHECK(waitpid(child, &status, WUNTRACED) == child && WIFSTOPPED(status));
}

static void end(pid_t child)
{
	CHECK(!kill(child, SIGKILL) && WTERMSIG(status_of(child)) == SIGKILL);
}

static void a_new_program_is_refused_while_the_owner_is_stopped(void)
{
	pid_t owner = fault_inside(1, stop);
	char got[8];

	await_stop(owner);
	int refusal = send_after_exec();
	end(owner);
	CHECK(refusal == ENOMEM && send_after_exec() == 0);
	CHECK(recv(fd, got, sizeof(got), 0) == 5);
	echo(fd, STREAK);
}

static void wait_for_the_other_socket(int signal)
{
	board->stuck = 1;
	send(other, "x", 1, 0);
	_exit(signal);
}

/* The C library has its own use for the entry through which Linux would report this death. */
static void owner_dies_while_its_handler_waits_for_another_lock(void)
{
	other = open_socket();
	pid_t holder = fork();

	if (!holder) {
		signal(SIGSEGV, stop);
		_exit(send(other, hole, 4, 0) != 4);
	}
	await_stop(holder);
	pid_t owner = fault_inside(1, wait_for_the_other_socket);
	while (!board->stuck)
		usleep(1000);
	usleep(50000);
	end(owner);
	end(holder);
	echo(fd, STREAK);
	echo(other, STREAK);
}

static struct mmsghdr entries[BATCH];
static struct iovec parts[BATCH][2];
static struct sockaddr_in names[BATCH];
static unsigned char bodies[BATCH][BATCH];

/* Entry i has i bytes, or room for BATCH, in two parts. */
static void prepare(int sending)
{
	for (int i = 0; i < BATCH; i++) {
		int len = sending ? i : BATCH;

		memset(bodies[i], sending ? i : 0, BATCH);
		parts[i][0] = (struct iovec){ bodies[i], len / 2 };
		parts[i][1] = (struct iovec){ bodies[i] + len / 2, len - len / 2 };
		names[i] = sending ? name_of(i / 10 == 3 ? other : fd) : home;
		entries[i].msg_hdr = (struct msghdr){ .msg_name = &names[i],
						      .msg_namelen = sizeof(names[i]),
						      .msg_iov = parts[i],
						      .msg_iovlen = 2 };
		entries[i].msg_len = -1;
	}
}

static void expect_batch(int socket, int first, int count)
{
	prepare(0);
	CHECK(recvmmsg(socket, entries, count, 0, NULL) == count);
	for (int i = 0; i < count; i++) {
		CHECK((int)entries[i].msg_len == first + i && !entries[i].msg_hdr.msg_flags);
		CHECK(names[i].sin_port == name_of(fd).sin_port);
		for (int at = 0; at < BATCH; at++)
			CHECK(bodies[i][at] == (at < first + i ? first + i : 0));
	}
}

static void batches_keep_lengths_names_and_order(void)
{
	other = open_socket();
	prepare(1);
	CHECK(sendmmsg(fd, entries, BATCH, 0) == BATCH);
	for (int i = 0; i < BATCH; i++)
		CHECK((int)entries[i].msg_len == i);
	expect_batch(other, 30, 10);
	expect_batch(fd, 0, 30);
	expect_batch(fd, 40, 60);
	CHECK(!poll(&(struct pollfd){ fd, POLLIN, 0 }, 1, 0));
}

static void a_bad_entry_ends_a_batch_and_loses_nothing(void)
{
	other = open_socket();
	prepare(1);
	parts[20][1].iov_base = NULL;
	CHECK(sendmmsg(fd, entries, BATCH, 0) == 20);
	CHECK(sendmmsg(fd, entries + 20, 2, 0) == -1 && errno == EFAULT);
	prepare(0);
	parts[7][0].iov_base = NULL;
	CHECK(recvmmsg(fd, entries, 20, 0, NULL) == 7);
	CHECK(recvmmsg(fd, entries, 20, 0, NULL) == -1 && errno == EFAULT);
	expect_batch(fd, 7, 13);
}

static const struct test_case cases[] = {
	CASE(threads_take_turns),
	CASE(children_of_the_owner_take_turns),
	CASE(owner_dies_inside),
	CASE(others_wait_for_the_owner),
	CASE(a_new_program_waits_for_the_owner),
	CASE(a_new_program_is_refused_while_the_owner_is_stopped),
	CASE(owner_dies_while_its_handler_waits_for_another_lock),
	CASE(batches_keep_lengths_names_and_order),
	CASE(a_bad_entry_ends_a_batch_and_loses_nothing),
};

int main(int argc, char **argv)
{
	if (argc == 2)
		return send(INHERITED, "later", 5, 0) == 5 ? 0 : errno;
	for (size_t i = 0; i < COUNT(cases); i++) {
		if (argc == 1) {
			puts(cases[i].name);
		} else if (!strcmp(argv[2], cases[i].name)) {
			CHECK(inet_pton(AF_INET, argv[1], &home.sin_addr) == 1);
			CHECK(!setrlimit(RLIMIT_CORE, &(struct rlimit){ 0, 0 }));
			hole = mmap(NULL, PAGE, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
			board = mmap(NULL, sizeof(*board), PROT_READ | PROT_WRITE,
				     MAP_SHARED | MAP_ANONYMOUS, -1, 0);
			fd = open_socket();
			alarm(60);
			cases[i].run();
			return 0;
		}
	}
	return argc == 1 ? 0 : 2;
}
