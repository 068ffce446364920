/* rds-requests: request and reply in their plainest form, with blocking calls on AF_RDS.
 *
 * The server is one thread that echoes each message. Each client is a thread with a socket of its
 * own, which keeps WINDOW requests of SIZE bytes outstanding and checks every byte of each reply.
 * A client makes at least REQUESTS requests; with 0 it makes one window, and goes on until SIGTERM.
 *
 * BUFFER is the size of the socket buffers, but a send buffer holds at least one message, and a
 * client's receive buffer one window. With less, RDS's congestion rules would let a client and the
 * server each wait in `send` for the other.
 *
 * Output: "bound" once the sockets are, "sent" once every client has sent its first window, and
 * "replies=N" as they arrive. Exit: 0 pass, 1 a wrong reply or a stall, 2 usage or socket error. */
#include <netdb.h>
#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <unistd.h>

enum { STALL_S = 50, TICKS_PER_S = 50, STACK = 256 << 10 };
static const char usage[] =
    "usage: rds-requests serve ADDR PORT SIZE BUFFER\n"
    "       rds-requests ask ADDR SERVER PORT SIZE BUFFER CLIENTS WINDOW REQUESTS\n";

struct client { long number; int sock; };
static long size, buffer, clients, window, requests;
static struct addrinfo *server;
static atomic_long replies, started, finished, sending;
static atomic_int open_ended;

static void die(const char *what) { perror(what); exit(2); }
static void bad_usage(void) { fputs(usage, stderr); exit(2); }
static void on_term(int signo) { (void)signo; open_ended = 0; }
static long larger(long a, long b) { return a > b ? a : b; }

static long number(const char *text, long least) {
    char *end;
    long n = strtol(text, &end, 10);
    if (end == text || *end || n < least) bad_usage();
    return n;
}

static struct addrinfo *address(const char *host, const char *port) {
    struct addrinfo *found, hints = { .ai_flags = AI_NUMERICHOST | AI_NUMERICSERV };
    if (getaddrinfo(host, port, &hints, &found)) bad_usage();
    return found;
}

static void *allocate(size_t bytes) {
    void *memory = malloc(bytes);
    if (!memory) die("malloc");
    return memory;
}

static int bound_socket(const struct addrinfo *at, int receive_buffer) {
    int sock = socket(AF_RDS, SOCK_SEQPACKET, 0), send_buffer = larger(buffer, size);
    if (sock < 0) die("socket");
    if (setsockopt(sock, SOL_SOCKET, SO_SNDBUF, &send_buffer, sizeof send_buffer) ||
        setsockopt(sock, SOL_SOCKET, SO_RCVBUF, &receive_buffer, sizeof receive_buffer))
        die("setsockopt");
    if (bind(sock, at->ai_addr, at->ai_addrlen)) die("bind");
    return sock;
}

static void serve(const struct addrinfo *at) {
    int sock = bound_socket(at, buffer);
    char *message = allocate(size);
    puts("bound");
    for (;;) {
        struct sockaddr_storage from;
        socklen_t from_len = sizeof from;
        ssize_t len = recvfrom(sock, message, size, 0, (struct sockaddr *)&from, &from_len);
        if (len < 0) die("recvfrom");
        if (sendto(sock, message, len, 0, (struct sockaddr *)&from, from_len) != len) die("sendto");
    }
}

/* Each word depends on the client, the request and its own place. */
static void compose(uint64_t *words, long client, long request) {
    uint64_t word = (uint64_t)client << 40 | request;
    for (long i = 0; i < (size + 7) / 8; i++, word += 0x9e3779b97f4a7c15u) words[i] = word;
}

static void *run_client(void *argument) {
    const struct client *self = argument;
    uint64_t *message = allocate(size + 8);
    char *reply = allocate(size + 1);
    for (long sent = 0, received = 0;; received++, replies++) {
        while (sent - received < window && (sent < requests || open_ended)) {
            compose(message, self->number, sent);
            sending++;
            if (sendto(self->sock, message, size, 0, server->ai_addr, server->ai_addrlen) != size)
                die("sendto");
            sending--;
            if (++sent == window && ++started == clients) puts("sent");
        }
        if (received == sent) break;
        ssize_t len = recv(self->sock, reply, size + 1, 0);
        if (len < 0) die("recv");
        compose(message, self->number, received);
        if (len != size || memcmp(reply, message, size)) {
            fprintf(stderr, "reply %ld to client %ld is wrong\n", received, self->number);
            exit(1);
        }
    }
    finished++;
    return NULL;
}

static void start_clients(const struct addrinfo *at) {
    struct client *all = allocate(clients * sizeof *all);
    for (long i = 0; i < clients; i++)
        all[i] = (struct client){ i, bound_socket(at, larger(buffer, size * window)) };
    puts("bound");

    /* Only the main thread takes SIGTERM, so that no client's call is interrupted. */
    sigset_t term;
    sigemptyset(&term);
    sigaddset(&term, SIGTERM);
    pthread_sigmask(SIG_BLOCK, &term, NULL);
    pthread_attr_t attributes;
    pthread_attr_init(&attributes);
    pthread_attr_setstacksize(&attributes, STACK);
    for (long i = 0; i < clients; i++) {
        pthread_t thread;
        if (pthread_create(&thread, &attributes, run_client, &all[i])) die("pthread_create");
    }
    pthread_sigmask(SIG_UNBLOCK, &term, NULL);
}

static int await_clients(void) {
    for (long seen = 0, quiet = 0; quiet < STALL_S * TICKS_PER_S; quiet++) {
        int done = finished == clients;
        if (replies != seen) {
            printf("replies=%ld\n", seen = replies);
            quiet = 0;
        }
        if (done) return 0;
        usleep(1000000 / TICKS_PER_S);
    }
    fprintf(stderr, "no reply for %d s: of %ld clients, %ld have finished and %ld wait in send\n",
            STALL_S, clients, (long)finished, (long)sending);
    return 1;
}

int main(int argc, char **argv) {
    setvbuf(stdout, NULL, _IOLBF, 0);
    if (argc == 6 && !strcmp(argv[1], "serve")) {
        size = number(argv[4], 1), buffer = number(argv[5], 1);
        serve(address(argv[2], argv[3]));
    }
    if (argc != 10 || strcmp(argv[1], "ask")) bad_usage();
    server = address(argv[3], argv[4]);
    size = number(argv[5], 1), buffer = number(argv[6], 1);
    clients = number(argv[7], 1), window = number(argv[8], 1), requests = number(argv[9], 0);
    open_ended = requests == 0;
    requests = larger(requests, window);
    signal(SIGTERM, on_term);

    struct rlimit files;
    if (getrlimit(RLIMIT_NOFILE, &files)) die("getrlimit");
    files.rlim_cur = files.rlim_max;
    if (setrlimit(RLIMIT_NOFILE, &files)) die("setrlimit");
    start_clients(address(argv[2], "0"));
    return await_clients();
}
