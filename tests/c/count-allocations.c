/* Preloaded, it counts heap allocations in the first 8 bytes of the file $ALLOCATIONS. */
#define _GNU_SOURCE
#include <errno.h>
#include <fcntl.h>
#include <stdatomic.h>
#include <stdint.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

void *__libc_malloc(size_t), *__libc_calloc(size_t, size_t), *__libc_realloc(void *, size_t);
void *__libc_memalign(size_t, size_t);

static _Atomic uint64_t early, *count = &early;

__attribute__((constructor)) static void start(void)
{
	int file = open(getenv("ALLOCATIONS"), O_RDWR | O_CREAT | O_CLOEXEC, 0600);
	void *page = mmap(NULL, sizeof(*count), PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);

	if (page == MAP_FAILED || ftruncate(file, sizeof(*count)))
		abort();
	close(file);
	count = page;
}

void *malloc(size_t size)
{
	++*count;
	return __libc_malloc(size);
}

void *calloc(size_t number, size_t size)
{
	++*count;
	return __libc_calloc(number, size);
}

void *realloc(void *old, size_t size)
{
	++*count;
	return __libc_realloc(old, size);
}

int posix_memalign(void **block, size_t alignment, size_t size)
{
	++*count;
	*block = __libc_memalign(alignment, size);
	return *block ? 0 : ENOMEM;
}
