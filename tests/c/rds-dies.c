/* rds-dies: a child sends two messages, and is killed while a third is being copied.
 * With "shared" its parent holds the same socket, and then sends two more.
 * Message N is N's four little-endian bytes, repeated to 100,000 bytes.
 * Exit: 0 if the child died as planned, 1 if it did not, 2 for usage or a socket error. */
#include <arpa/inet.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

enum { LENGTH = 100000, HALF = 65536 };
static struct sockaddr_in self = { .sin_family = AF_INET }, peer = { .sin_family = AF_INET };
static uint32_t *words;

static void fail(const char *what) { perror(what); exit(2); }
static void on_fault(int signo) { (void)signo; raise(SIGKILL); }

static int open_socket(void) {
    int sock = socket(AF_RDS, SOCK_SEQPACKET, 0);
    if (sock < 0 || bind(sock, (struct sockaddr *)&self, sizeof self)) fail("socket");
    return sock;
}

static void transmit(int sock) {
    if (sendto(sock, words, LENGTH, 0, (struct sockaddr *)&peer, sizeof peer) != LENGTH) fail("sendto");
}

static void send_two(int sock, uint32_t first) {
    for (uint32_t number = first; number < first + 2; number++) {
        for (int i = 0; i < LENGTH / 4; i++) words[i] = htole32(number);
        transmit(sock);
    }
}

int main(int argc, char **argv) {
    if (argc != 5 || !inet_aton(argv[1], &self.sin_addr) || !inet_aton(argv[2], &peer.sin_addr))
        return fputs("usage: rds-dies ADDR PEER PORT alone|shared\n", stderr), 2;
    peer.sin_port = htons(atoi(argv[3]));
    words = mmap(NULL, 2 * HALF, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (words == MAP_FAILED) fail("mmap");
    int shared = !strcmp(argv[4], "shared"), sock = shared ? open_socket() : -1, status;
    pid_t child = fork();
    if (child == 0) {
        if (!shared) sock = open_socket();
        send_two(sock, 0);
        signal(SIGSEGV, on_fault);
        if (mprotect((char *)words + HALF, HALF, PROT_NONE)) fail("mprotect");
        transmit(sock);
        return 1;
    }
    if (child < 0 || waitpid(child, &status, 0) < 0) fail("fork");
    if (!WIFSIGNALED(status) || WTERMSIG(status) != SIGKILL) return 1;
    if (shared) send_two(sock, 2);
    return 0;
}
