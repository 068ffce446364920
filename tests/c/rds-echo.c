/* rds-echo: pings an RDS host with blocking calls, which on Linux wait for the path probe.
 * Exit: 0 if every ping was answered, 1 if one was not, 2 for usage or a socket error. */
#include <netdb.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/socket.h>
#include <unistd.h>

static struct addrinfo *address(const char *host, const char *port) {
    struct addrinfo *found, hints = { .ai_flags = AI_NUMERICHOST | AI_NUMERICSERV };
    if (!getaddrinfo(host, port, &hints, &found)) return found;
    fprintf(stderr, "%s port %s is not an address\n", host, port);
    exit(2);
}

int main(int argc, char **argv) {
    if (argc != 5) return fputs("usage: rds-echo ADDR PEER PORT COUNT\n", stderr), 2;
    struct addrinfo *self = address(argv[1], argv[3]), *peer = address(argv[2], "0");
    struct timeval limit = { .tv_sec = 40 };
    int sock = socket(AF_RDS, SOCK_SEQPACKET, 0);
    if (sock < 0 || bind(sock, self->ai_addr, self->ai_addrlen) ||
        setsockopt(sock, SOL_SOCKET, SO_RCVTIMEO, &limit, sizeof limit))
        return perror("socket"), 2;
    alarm(50);
    for (int left = atoi(argv[4]); left > 0; left--) {
        char answer;
        if (sendto(sock, "", 0, 0, peer->ai_addr, peer->ai_addrlen)) return perror("sendto"), 2;
        if (recv(sock, &answer, 1, 0)) return perror("no answer"), 1;
    }
    return 0;
}
