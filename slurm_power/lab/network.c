/*
 * The lab's emulated network, preloaded into its daemons and jobs, so that a node can fall silent without root.
 *
 * Node N has the address NODE_NETWORK + N, which its processes find in $EMULATED_ADDRESS and connect from. Every other
 * address is the controller's, host 0. Byte N of the file LINKS is set while node N is unreachable, and byte 0 while
 * any node is. services.py writes that file, and listens on BLACK_HOLE_PORT.
 */
#define _GNU_SOURCE
#undef _FORTIFY_SOURCE
#include <arpa/inet.h>
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <netinet/in.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <sys/uio.h>
#include <unistd.h>

#define REAL(name) \
	static __typeof__(name) *real; \
	if (!real) \
		real = dlsym(RTLD_NEXT, #name)

enum { HOSTS = 256, PAUSE_US = 10000 };

union address {
	struct sockaddr any;
	struct sockaddr_in v4;
	struct sockaddr_in6 v6;
};

static const unsigned char all_up[HOSTS];
static const volatile unsigned char *is_down = all_up;
static unsigned own_host;

static unsigned host_at(uint32_t ip)
{
	return ip - NODE_NETWORK < HOSTS ? ip - NODE_NETWORK : 0;
}

__attribute__((constructor)) static void find_links(void)
{
	const char *own = getenv("EMULATED_ADDRESS");
	int before = errno, file = open(LINKS, O_RDONLY | O_CLOEXEC);
	void *mapped = file < 0 ? MAP_FAILED : mmap(NULL, HOSTS, PROT_READ, MAP_SHARED, file, 0);

	own_host = own ? host_at(ntohl(inet_addr(own))) : 0;
	if (mapped != MAP_FAILED)
		is_down = mapped;
	if (file >= 0)
		close(file);
	errno = before;
}

/* 0 if it is not IPv4, whether plain or mapped into IPv6. */
static uint32_t ip_of(const union address *address)
{
	if (address->any.sa_family == AF_INET)
		return ntohl(address->v4.sin_addr.s_addr);
	return IN6_IS_ADDR_V4MAPPED(&address->v6.sin6_addr) ? ntohl(address->v6.sin6_addr.s6_addr32[3]) : 0;
}

static union address address_of(int family, unsigned node, unsigned port)
{
	union address made = { .v6 = { .sin6_family = family, .sin6_port = htons(port) } };

	if (family == AF_INET) {
		made.v4.sin_addr.s_addr = htonl(NODE_NETWORK + node);
	} else {
		made.v6.sin6_addr.s6_addr32[2] = htonl(0xffff);
		made.v6.sin6_addr.s6_addr32[3] = htonl(NODE_NETWORK + node);
	}
	return made;
}

/* The node that keeps this process from that host, or 0. */
static unsigned node_in_the_way(unsigned host)
{
	if (host == own_host)
		return 0;
	if (own_host && is_down[own_host])
		return own_host;
	return host && is_down[host] ? host : 0;
}

static int option_of(int descriptor, int name)
{
	int value = -1;
	socklen_t size = sizeof(value);

	getsockopt(descriptor, SOL_SOCKET, name, &value, &size);
	return value;
}

/* The size of a TCP socket's addresses, and 0 for any other file. */
static socklen_t address_size(int descriptor)
{
	int family = option_of(descriptor, SO_DOMAIN);

	if ((family != AF_INET && family != AF_INET6) || option_of(descriptor, SO_TYPE) != SOCK_STREAM)
		return 0;
	return family == AF_INET ? sizeof(struct sockaddr_in) : sizeof(struct sockaddr_in6);
}

int connect(int descriptor, __CONST_SOCKADDR_ARG given, socklen_t size)
{
	REAL(connect);
	const union address *target = (const union address *) given.__sockaddr__;
	int before = errno, on = 1;
	socklen_t own_size = own_host || is_down[0] ? address_size(descriptor) : 0;
	union address other;
	unsigned node;

	if (own_size && target && size >= own_size && target->any.sa_family == option_of(descriptor, SO_DOMAIN)) {
		if ((node = node_in_the_way(host_at(ip_of(target))))) {
			other = address_of(target->any.sa_family, node, BLACK_HOLE_PORT);
			return real(descriptor, &other.any, own_size);
		}
		if (own_host && ip_of(target) >> 24 == IN_LOOPBACKNET) {
			other = address_of(target->any.sa_family, own_host, 0);
			setsockopt(descriptor, IPPROTO_IP, IP_BIND_ADDRESS_NO_PORT, &on, sizeof(on));
			syscall(SYS_bind, descriptor, &other, own_size);
		}
	}
	errno = before;
	return real(descriptor, given, size);
}

static int is_quiet(int descriptor)
{
	union address peer;
	socklen_t size = is_down[0] ? address_size(descriptor) : 0;

	/* Unlike getpeername(), this still answers once the peer has been killed. */
	return size && !getsockopt(descriptor, SOL_SOCKET, SO_PEERNAME, &peer, &size) &&
	       node_in_the_way(host_at(ip_of(&peer)));
}

/* As with TCP through a cut that heals, nothing fails and all comes late. A caller that polls is slowed, or it would spin. */
static int would_block(int descriptor, int flags)
{
	int before = errno;

	while (is_quiet(descriptor)) {
		usleep(PAUSE_US);
		if (flags & MSG_DONTWAIT || fcntl(descriptor, F_GETFL) & O_NONBLOCK) {
			errno = EAGAIN;
			return 1;
		}
	}
	errno = before;
	return 0;
}

#define THROUGH_CABLE(name, flags, parameters, ...) \
	ssize_t name parameters \
	{ \
		REAL(name); \
		return would_block(file, flags) ? -1 : real(file, __VA_ARGS__); \
	}

THROUGH_CABLE(read, 0, (int file, void *data, size_t size), data, size)
THROUGH_CABLE(write, 0, (int file, const void *data, size_t size), data, size)
THROUGH_CABLE(readv, 0, (int file, const struct iovec *parts, int count), parts, count)
THROUGH_CABLE(writev, 0, (int file, const struct iovec *parts, int count), parts, count)
THROUGH_CABLE(recv, flags, (int file, void *data, size_t size, int flags), data, size, flags)
THROUGH_CABLE(send, flags, (int file, const void *data, size_t size, int flags), data, size, flags)
THROUGH_CABLE(recvmsg, flags, (int file, struct msghdr *message, int flags), message, flags)
THROUGH_CABLE(sendmsg, flags, (int file, const struct msghdr *message, int flags), message, flags)
THROUGH_CABLE(__read_chk, 0, (int file, void *data, size_t size, size_t room), data, size, room)
THROUGH_CABLE(__recv_chk, flags, (int file, void *data, size_t size, size_t room, int flags), data, size, room, flags)
