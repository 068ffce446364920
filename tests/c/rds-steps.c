/* Does what services do to themselves, and uses an AF_RDS socket in between.
 *
 *   rds-steps ADDRESS STEP[=ARGUMENT]... [-- PROGRAM ARGUMENT...]
 *
 * The table at the end lists the steps. The first one that fails ends the program with status 1,
 * after a line with its name and errno. A PROGRAM is executed after the last step. */
#define _GNU_SOURCE
#include <arpa/inet.h>
#include <errno.h>
#include <fcntl.h>
#include <grp.h>
#include <limits.h>
#include <linux/filter.h>
#include <linux/rds.h>
#include <linux/seccomp.h>
#include <poll.h>
#include <pthread.h>
#include <semaphore.h>
#include <signal.h>
#include <stddef.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

#define LARGEST (1 << 20)
#define COUNT(array) (sizeof(array) / sizeof(*(array)))

/* The latest socket, and its address. */
static int fd = -1;
static struct sockaddr_in self = {.sin_family = AF_INET};

static void say(const char *first, const char *second)
{
    char line[256];
    int len = snprintf(line, sizeof(line), "%s: %s\n", first, second);
    if (write(STDOUT_FILENO, line, len) != len)
        _exit(3);
}

static int fail_with(int error)
{
    errno = error;
    return -1;
}

static int open_socket(char *unused __attribute__((unused)))
{
    self.sin_port = 0;
    return fd = socket(AF_RDS, SOCK_SEQPACKET, 0);
}

/* To this port, or to a free one. */
static int bind_socket(char *port)
{
    socklen_t len = sizeof(self);
    self.sin_port = htons(atoi(port));
    if (bind(fd, (struct sockaddr *)&self, len))
        return -1;
    return getsockname(fd, (struct sockaddr *)&self, &len);
}

static int close_socket(char *unused __attribute__((unused)))
{
    return close(fd);
}

/* Closes the socket, and gives its port to a new one. */
static int reopen(char *unused)
{
    struct sockaddr_in before = self;
    if (close(fd) || open_socket(unused) < 0)
        return -1;
    self = before;
    return bind(fd, (struct sockaddr *)&self, sizeof(self));
}

static int send_to_self(const void *message, size_t len)
{
    return sendto(fd, message, len, 0, (struct sockaddr *)&self, sizeof(self));
}

/* Sends itself messages of doubling sizes, up to this one. */
static int round_trips(char *most)
{
    static char sent[LARGEST / 4], got[LARGEST / 4];
    for (int len = 1; len <= atoi(most) && len <= (int)sizeof(sent); len *= 2) {
        memset(sent, len % 251, len);
        int received = send_to_self(sent, len) < 0 ? -1 : recv(fd, got, sizeof(got), 0);
        if (received < 0)
            return -1;
        if (received != len || memcmp(sent, got, len))
            return fail_with(EBADMSG);
    }
    return 0;
}

/* Sends an empty message to port 9 of another address. */
static int send_to_address(char *address)
{
    struct sockaddr_in to = {AF_INET, htons(9), {inet_addr(address)}, {0}};
    return sendto(fd, "", 0, 0, (struct sockaddr *)&to, sizeof(to));
}

static int set_timeout(long microseconds)
{
    struct timeval timeout = {microseconds / 1000000, microseconds % 1000000};
    return setsockopt(fd, SOL_SOCKET, SO_RCVTIMEO, &timeout, sizeof(timeout));
}

/* Sleeps in a receive until that times out. */
static int time_out(char *unused __attribute__((unused)))
{
    char byte;
    if (set_timeout(20000))
        return -1;
    if (recv(fd, &byte, 1, 0) >= 0)
        return fail_with(EBADMSG);
    return errno == ETIMEDOUT ? set_timeout(0) : -1;
}

/* Waits for a message from elsewhere, for up to this many seconds or for ever. */
static int receive(char *seconds)
{
    char byte;
    say("receive", "waiting");
    return set_timeout(atol(seconds) * 1000000) ? -1 : recv(fd, &byte, 1, 0);
}

static int resize(char *size)
{
    int wanted = atoi(size), got = 0;
    socklen_t len = sizeof(got);
    if (setsockopt(fd, SOL_SOCKET, SO_RCVBUF, &wanted, len) ||
        getsockopt(fd, SOL_SOCKET, SO_RCVBUF, &got, &len))
        return -1;
    return got == 2 * wanted ? 0 : fail_with(EBADMSG);
}

static int cancel(char *unused __attribute__((unused)))
{
    return setsockopt(fd, SOL_RDS, RDS_CANCEL_SENT_TO, &self, sizeof(self));
}

static int query(char *unused __attribute__((unused)))
{
    static char counters[1 << 16];
    socklen_t len = sizeof(counters);
    return getsockopt(fd, SOL_RDS, RDS_INFO_COUNTERS, counters, &len);
}

/* Waits for SIGUSR1, after a line that ends with the argument. */
static int await_signal(char *name)
{
    sigset_t set;
    sigemptyset(&set);
    sigaddset(&set, SIGUSR1);
    sigprocmask(SIG_BLOCK, &set, NULL);
    say("wait", name);
    while (sigwaitinfo(&set, NULL) < 0)
        ;
    return 0;
}

static int lock_memory(char *unused __attribute__((unused)))
{
    return mlockall(MCL_CURRENT | MCL_FUTURE);
}

static int change_root(char *folder)
{
    return chroot(folder) ? -1 : chdir("/");
}

static int change_user(char *number)
{
    return setgroups(0, NULL) || setgid(atoi(number)) ? -1 : setuid(atoi(number));
}

/* Closes every descriptor above the socket, and allows no new one. */
static int give_up_descriptors(char *unused __attribute__((unused)))
{
    closefrom(fd + 1);
    return setrlimit(RLIMIT_NOFILE, &(struct rlimit){0, 0});
}

/* Installs a seccomp filter for a list of system calls' numbers. */
static int filter(char *list, unsigned listed, unsigned others)
{
    struct sock_filter rules[512] = {
        BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, nr))};
    unsigned short len = 1;
    for (char *number; len < COUNT(rules) - 2 && (number = strsep(&list, ","));) {
        rules[len++] = (struct sock_filter)BPF_JUMP(BPF_JMP | BPF_JEQ, atoi(number), 0, 1);
        rules[len++] = (struct sock_filter)BPF_STMT(BPF_RET, listed);
    }
    rules[len++] = (struct sock_filter)BPF_STMT(BPF_RET, others);
    if (prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0))
        return -1;
    return prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &(struct sock_fprog){len, rules});
}

static int allow_only(char *list)
{
    return filter(list, SECCOMP_RET_ALLOW, SECCOMP_RET_KILL_PROCESS);
}

static int refuse(char *list)
{
    return filter(list, SECCOMP_RET_ERRNO | EACCES, SECCOMP_RET_ALLOW);
}

static sem_t thread_ready;

static void *use_socket_and_stay(void *unused __attribute__((unused)))
{
    char byte;
    recv(fd, &byte, 1, MSG_DONTWAIT);
    sem_post(&thread_ready);
    for (;;)
        pause();
    return NULL;
}

/* Starts a thread that has used the socket, and lasts. */
static int start_thread(char *unused __attribute__((unused)))
{
    pthread_t thread;
    sigset_t all, before;
    sigfillset(&all);
    sem_init(&thread_ready, 0, 0);
    pthread_sigmask(SIG_BLOCK, &all, &before);
    int error = pthread_create(&thread, NULL, use_socket_and_stay, NULL);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    return error ? fail_with(error) : sem_wait(&thread_ready);
}

static void *live_briefly(void *unused)
{
    int failed = open_socket(unused) < 0 || bind_socket("0") || round_trips("65536") ||
                 time_out(unused) || close_socket(unused);
    return (void *)(long)(failed ? errno : 0);
}

static void *query_briefly(void *unused)
{
    int failed = open_socket(unused) < 0 || query(unused) < 0 || close_socket(unused);
    return (void *)(long)(failed ? errno : 0);
}

static int on_stack_of(size_t size, void *(*body)(void *))
{
    pthread_attr_t attributes;
    pthread_t thread;
    void *error;
    pthread_attr_init(&attributes);
    pthread_attr_setstacksize(&attributes, size);
    if ((errno = pthread_create(&thread, &attributes, body, NULL)))
        return -1;
    pthread_join(thread, &error);
    return error ? fail_with((long)error) : 0;
}

/* A socket's whole life on the smallest stack there is, and a query on the one that it needs. */
static int on_small_stack(char *unused __attribute__((unused)))
{
    if (on_stack_of(PTHREAD_STACK_MIN, live_briefly) < 0)
        return -1;
    return on_stack_of(PTHREAD_STACK_MIN + (32 << 10), query_briefly);
}

#define HANDED 200

/* Written before a send and read after its receive, with nothing else to order the two. */
static int handed[HANDED];

static void *hand_over(void *unused __attribute__((unused)))
{
    for (int index = 0; index < HANDED; index++) {
        handed[index] = index + 1;
        if (send_to_self(&index, sizeof(index)) < 0)
            abort();
    }
    return NULL;
}

/* One thread passes data to another, and tells it so through the socket. */
static int pass_between_threads(char *unused __attribute__((unused)))
{
    pthread_t thread;
    if ((errno = pthread_create(&thread, NULL, hand_over, NULL)))
        return -1;
    for (int expected = 0, index; expected < HANDED; expected++) {
        if (recv(fd, &index, sizeof(index), 0) < 0)
            return -1;
        if (index != expected || handed[index] != index + 1)
            return fail_with(EBADMSG);
    }
    return pthread_join(thread, NULL);
}

static void *send_some(void *unused __attribute__((unused)))
{
    for (int index = 0; index < HANDED; index++)
        if (send_to_self(&index, sizeof(index)) < 0)
            abort();
    return NULL;
}

static void *receive_some(void *unused __attribute__((unused)))
{
    for (int count = 0, index; count < HANDED; count++)
        if (recv(fd, &index, sizeof(index), 0) < 0)
            abort();
    return NULL;
}

static void *open_some(void *unused __attribute__((unused)))
{
    for (int count = 0; count < 5; count++)
        if (close(socket(AF_RDS, SOCK_SEQPACKET, 0)))
            abort();
    return NULL;
}

/* Two threads each send, receive, and open sockets of their own. */
static int share_between_threads(char *unused __attribute__((unused)))
{
    void *(*jobs[])(void *) = {send_some, receive_some, open_some};
    pthread_t threads[2 * COUNT(jobs)];
    for (size_t index = 0; index < COUNT(threads); index++)
        if ((errno = pthread_create(&threads[index], NULL, jobs[index / 2], NULL)))
            return -1;
    for (size_t index = 0; index < COUNT(threads); index++)
        pthread_join(threads[index], NULL);
    return 0;
}

static volatile int raced;

static void *race_along(void *unused)
{
    raced++;
    return unused;
}

/* A mistake that ThreadSanitizer must still find. */
static int race(char *unused __attribute__((unused)))
{
    pthread_t thread;
    pthread_create(&thread, NULL, race_along, NULL);
    usleep(20000);
    race_along(NULL);
    return pthread_join(thread, NULL);
}

/* A mistake that a memory checker must still find: it receives more than the buffer holds. */
static int overflow(char *unused __attribute__((unused)))
{
    volatile size_t len = 16;
    char *buffer = malloc(len / 2);
    int result = send_to_self("more than eight", len) < 0 ? -1 : recv(fd, buffer, len, 0);
    free(buffer);
    return result;
}

static const struct {
    const char *name;
    int (*run)(char *argument);
} steps[] = {
    {"open", open_socket},
    {"bind", bind_socket},
    {"close", close_socket},
    {"reopen", reopen},
    {"trips", round_trips},
    {"send", send_to_address},
    {"timeout", time_out},
    {"receive", receive},
    {"resize", resize},
    {"cancel", cancel},
    {"query", query},
    {"wait", await_signal},
    {"mlockall", lock_memory},
    {"chroot", change_root},
    {"user", change_user},
    {"nofile", give_up_descriptors},
    {"allow", allow_only},
    {"refuse", refuse},
    {"thread", start_thread},
    {"small-stack", on_small_stack},
    {"pass", pass_between_threads},
    {"share", share_between_threads},
    {"race", race},
    {"overflow", overflow},
};

int main(int argc, char **argv)
{
    int last = 2;
    while (last < argc && strcmp(argv[last], "--"))
        last++;
    if (argc < 3 || inet_pton(AF_INET, argv[1], &self.sin_addr) != 1) {
        fputs("usage: rds-steps ADDRESS STEP[=ARGUMENT]... [-- PROGRAM ARGUMENT...]\n", stderr);
        return 2;
    }
    /* Opened now, as another user may not find the way to it. */
    int program = last + 1 < argc ? open(argv[last + 1], O_PATH | O_CLOEXEC) : -1;
    for (int index = 2; index < last; index++) {
        char *argument = argv[index], *name = strsep(&argument, "=");
        size_t step = 0;
        while (step < COUNT(steps) && strcmp(steps[step].name, name))
            step++;
        if (step == COUNT(steps)) {
            say(name, "no such step");
            return 2;
        }
        if (steps[step].run(argument ? argument : "") < 0) {
            say(name, strerrorname_np(errno));
            return 1;
        }
    }
    if (last == argc)
        return 0;
    fexecve(program, argv + last + 1, environ);
    say("exec", strerrorname_np(errno));
    return 1;
}
