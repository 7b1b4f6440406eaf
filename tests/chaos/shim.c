/*
 * Preloaded into a lab's daemons, so that one of them can be given a wrong clock, stalled connections or a full disk
 * without root, and without touching the machine.
 * Each reads its state from the file $CHAOS_FOLDER/SERVICE; see world.py.
 */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <time.h>
#include <unistd.h>

#define REAL(name) \
	static __typeof__(name) *real; \
	if (!real) \
		real = dlsym(RTLD_NEXT, #name)

static const volatile struct { int64_t ahead_s, is_cut, is_full; } untouched, *state = &untouched;

/* The name passes through the environment to the service's helpers. */
__attribute__((constructor)) static void find_state(int argc, char **argv)
{
	char text[PATH_MAX];
	void *mapped;
	int file;

	if (argc > 4 && !strcmp(argv[3], "slurm_power")) {
		snprintf(text, sizeof(text), argc > 6 ? "%s:%s" : "%s", argv[4], argv[argc - 1]);
		setenv("CHAOS_SERVICE", text, 0);
	}
	if (!getenv("CHAOS_SERVICE") || !getenv("CHAOS_FOLDER"))
		return;
	snprintf(text, sizeof(text), "%s/%s", getenv("CHAOS_FOLDER"), getenv("CHAOS_SERVICE"));
	if ((file = open(text, O_RDONLY)) < 0)
		return;
	if ((mapped = mmap(NULL, sizeof(*state), PROT_READ, MAP_SHARED, file, 0)) != MAP_FAILED)
		state = mapped;
	close(file);
}

int clock_gettime(clockid_t clock, struct timespec *now)
{
	REAL(clock_gettime);
	int status = real(clock, now);

	if (!status && clock == CLOCK_REALTIME)
		now->tv_sec += state->ahead_s;
	return status;
}

/* As with TCP through a cut that mends, nothing is refused, and all of it comes late. */
static void wait_while_cut(int descriptor)
{
	int domain = 0;
	socklen_t size = sizeof(domain);

	if (state->is_cut && !getsockopt(descriptor, SOL_SOCKET, SO_DOMAIN, &domain, &size) && domain == AF_INET)
		while (state->is_cut)
			usleep(50000);
}

ssize_t send(int descriptor, const void *data, size_t size, int flags)
{
	REAL(send);
	wait_while_cut(descriptor);
	return real(descriptor, data, size, flags);
}

ssize_t recv(int descriptor, void *data, size_t size, int flags)
{
	REAL(recv);
	wait_while_cut(descriptor);
	return real(descriptor, data, size, flags);
}

static int is_on_full_disk(int descriptor)
{
	char link[32], path[PATH_MAX] = "";

	if (!state->is_full)
		return 0;
	snprintf(link, sizeof(link), "/proc/self/fd/%d", descriptor);
	if (readlink(link, path, sizeof(path) - 1) < 0 || !strstr(path, "/state/slurm-power/"))
		return 0;
	errno = ENOSPC;
	return 1;
}

ssize_t write(int descriptor, const void *data, size_t size)
{
	REAL(write);
	return is_on_full_disk(descriptor) ? -1 : real(descriptor, data, size);
}

ssize_t pwrite64(int descriptor, const void *data, size_t size, off64_t at)
{
	REAL(pwrite64);
	return is_on_full_disk(descriptor) ? -1 : real(descriptor, data, size, at);
}
