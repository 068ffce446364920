/* The C library behind the commands of tests/e2e/languages/driver.rs. */
#include <arpa/inet.h>
#include <err.h>
#include <errno.h>
#include <rdsd.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define IS(name) (!strcmp(words[0], name))
#define SET(level, option, value) rds_setsockopt(fd, level, option, &(value), sizeof(value))

static int fd = -1;
static char words[5][64], buffer[2 << 20], answer[2 << 20];

static int receive(void)
{
	static const char *kinds[] = { "message", "no_socket", "expired", "expired_in_doubt",
				       "down", "up", "lost_state" };
	struct rdsd_arrival it;
	ssize_t len = rds_recv_any(fd, buffer, sizeof(buffer), 0, &it);

	if (len < 0)
		return -1;
	char *end = answer + sprintf(answer, "%s %s", kinds[it.kind], inet_ntoa(it.address.v4.sin_addr));
	if (it.kind < RDSD_PEER_DOWN)
		sprintf(end, " %d %.*s", ntohs(it.address.v4.sin_port), (int)len, buffer);
	return 0;
}

static int echo(int count)
{
	while (count--) {
		struct sockaddr_in from;
		socklen_t from_len = sizeof(from);
		ssize_t len = rds_recvfrom(fd, buffer, sizeof(buffer), 0, (struct sockaddr *)&from, &from_len);

		if (len < 0 || rds_sendto(fd, buffer, len, 0, (struct sockaddr *)&from, from_len) < 0)
			return -1;
	}
	return 0;
}

static int perform(void)
{
	struct sockaddr_in sin = { .sin_family = AF_INET, .sin_port = htons(atoi(words[2])) };
	struct sockaddr *address = (struct sockaddr *)&sin;
	socklen_t len = sizeof(sin);
	int value = atoi(words[1]), on = 1;
	struct timeval time = { value / 1000, value % 1000 * 1000 };
	uint8_t tos = value;

	inet_pton(AF_INET, words[1], &sin.sin_addr);
	if (IS("bind")) {
		fd = rds_socket(AF_RDS, SOCK_SEQPACKET, 0);
		return fd < 0 || rds_bind(fd, address, len) || rds_getsockname(fd, address, &len) ||
		       !sprintf(answer, "%d", ntohs(sin.sin_port));
	}
	if (IS("timeout"))
		return SET(SOL_SOCKET, SO_SNDTIMEO, time) || SET(SOL_SOCKET, SO_RCVTIMEO, time);
	if (IS("tos"))
		return rds_ioctl(fd, SIOCRDSSETTOS, &tos);
	if (IS("expiry"))
		return SET(SOL_RDS, RDSD_EXPIRY, value);
	if (IS("buffers"))
		return SET(SOL_SOCKET, SO_SNDBUF, value) || SET(SOL_SOCKET, SO_RCVBUF, value);
	if (IS("notices"))
		return SET(SOL_RDS, RDSD_UNDELIVERED, on) || SET(SOL_RDS, RDSD_PEER_NOTICES, on);
	if (IS("send")) {
		int size = snprintf(buffer, sizeof(buffer), "%0*d", atoi(words[3]), atoi(words[4]));

		return rds_sendto(fd, buffer, size, 0, address, len) < 0;
	}
	if (IS("receive"))
		return receive();
	if (IS("echo"))
		return echo(value);
	if (IS("cancel"))
		return SET(SOL_RDS, RDS_CANCEL_SENT_TO, sin);
	if (IS("flush"))
		return rds_flush(fd);
	if (IS("close"))
		return rds_close(fd);
	errx(1, "no such command: %s", words[0]);
}

int main(void)
{
	char line[256];

	setlinebuf(stdout);
	while (fgets(line, sizeof(line), stdin)) {
		sscanf(line, "%63s %63s %63s %63s %63s", words[0], words[1], words[2], words[3], words[4]);
		answer[0] = 0;
		if (perform())
			printf("error %d %s\n", errno, rds_last_error());
		else
			printf("ok %s\n", answer);
	}
	return 0;
}
