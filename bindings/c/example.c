/*
 * Sends a message between two sockets, and then one to a port that nobody has. rdsd must be running.
 *
 *     cc example.c $(pkg-config --cflags --libs rdsd) -o example
 *     ./example [ADDRESS]
 */
#include <arpa/inet.h>
#include <rdsd.h>
#include <stdio.h>
#include <stdlib.h>

static ssize_t check(ssize_t result)
{
	if (result < 0) {
		fprintf(stderr, "%s\n", rds_last_error());
		exit(1);
	}
	return result;
}

/* Binds a new socket to a free port, and fills that port in. */
static int open_socket(struct sockaddr_in *address)
{
	struct timeval timeout = { .tv_sec = 30 };
	socklen_t len = sizeof(*address);
	int fd = (int)check(rds_socket(AF_RDS, SOCK_SEQPACKET, 0));

	check(rds_bind(fd, (struct sockaddr *)address, len));
	check(rds_getsockname(fd, (struct sockaddr *)address, &len));
	check(rds_setsockopt(fd, SOL_SOCKET, SO_RCVTIMEO, &timeout, sizeof(timeout)));
	return fd;
}

int main(int argc, char **argv)
{
	struct sockaddr_in here = { .sin_family = AF_INET };
	if (inet_pton(AF_INET, argc > 1 ? argv[1] : "127.0.0.1", &here.sin_addr) != 1) {
		fprintf(stderr, "usage: %s [IPV4-ADDRESS]\n", argv[0]);
		return 2;
	}
	struct sockaddr_in there = here, from;
	int client = open_socket(&here), server = open_socket(&there);

	/* Use lane 1, give up on a message after 10 s, and be told of any that is not delivered. */
	uint8_t lane = 1;
	int expiry_ms = 10000, on = 1;
	check(rds_ioctl(client, SIOCRDSSETTOS, &lane));
	check(rds_setsockopt(client, SOL_RDS, RDSD_EXPIRY, &expiry_ms, sizeof(expiry_ms)));
	check(rds_setsockopt(client, SOL_RDS, RDSD_UNDELIVERED, &on, sizeof(on)));

	char text[64];
	socklen_t from_len = sizeof(from);
	check(rds_sendto(client, "hello", 5, 0, (struct sockaddr *)&there, sizeof(there)));
	ssize_t len =
		check(rds_recvfrom(server, text, sizeof(text), 0, (struct sockaddr *)&from, &from_len));
	printf("received \"%.*s\" from port %d\n", (int)len, text, ntohs(from.sin_port));

	/* The send succeeds, and a notice follows. */
	struct sockaddr_in nobody = there;
	struct rdsd_arrival arrival;
	nobody.sin_port = htons(9);
	check(rds_sendto(client, "anyone?", 7, 0, (struct sockaddr *)&nobody, sizeof(nobody)));
	check(rds_recv_any(client, text, sizeof(text), 0, &arrival));
	if (arrival.kind == RDSD_NO_SOCKET)
		printf("no socket is at port %d\n", ntohs(arrival.address.v4.sin_port));

	check(rds_close(server));
	check(rds_close(client));
	return 0;
}
