/* What the programs that run one named case at a time share. */
#pragma once
#include <arpa/inet.h>
#include <errno.h>
#include <stdio.h>
#include <unistd.h>

#define CHECK(condition) \
	do { \
		if (!(condition)) { \
			dprintf(2, "line %d: %s (errno %d)\n", __LINE__, #condition, errno); \
			_exit(1); \
		} \
	} while (0)
#define COUNT(array) (sizeof(array) / sizeof(*(array)))
#define CASE(function) { #function, function }

struct test_case {
	const char *name;
	void (*run)(void);
};

static struct sockaddr_in name_of(int fd)
{
	struct sockaddr_in name;
	socklen_t len = sizeof(name);
	CHECK(!getsockname(fd, &name, &len));
	return name;
}
