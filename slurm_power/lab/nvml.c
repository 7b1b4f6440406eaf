/*
 * An emulated libnvidia-ml.so.1 for the real pynvml to load: the calls that slurm-power makes, with NVML's
 * units, range checks, error codes and delays.
 *
 * A node's GPUs are the file `board` beside its copy of this library. gpu_board.py has the same layout.
 */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <stdint.h>
#include <stdio.h>
#include <string.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <time.h>
#include <unistd.h>

enum {
	SUCCESS = 0, UNINITIALIZED = 1, INVALID_ARGUMENT = 2, NOT_SUPPORTED = 3, NO_PERMISSION = 4, NOT_FOUND = 6,
	INSUFFICIENT_SIZE = 7, DRIVER_NOT_LOADED = 9, GPU_IS_LOST = 15, RESET_REQUIRED = 16, VERSION_MISMATCH = 18,
	WRONG_STRUCT = 25,
};
enum { BOARD_VERSION = 5, MAX_GPUS = 16, MAX_SLICES = 7, RECOVERY_ACTION_FIELD = 230, UNSIGNED_INT_VALUE = 1 };
enum { NVLINKS = 18, CORRECTED = 0, VOLATILE = 0, IDLE = 0x1, POWER_CAP = 0x4, SRAM_STATUS_V1 = 0x1000068 };
enum { CLOCK_SETTING = 0x2, HW_SLOWDOWN = 0x8, SW_THERMAL = 0x20, SM_CLOCK = 1, IDLE_MHZ = 345, TOP_MHZ = 1980 };
enum { DRAIN_PEERS = 3, RECOVER_IMEX = 5, FABRIC_INFO_V2 = 0x2000024 };
/* An H100 gives its draw as the mean of a second, and renews that ten times a second. */
enum { TICKS = 10, TICK_NS = 100000000 };

struct gpu {
	char uuid[48];
	double energy_mj, corrected;
	int64_t load_until_ns; /* A load lapses by itself, so a killed job's GPU goes idle. */
	uint32_t minor, pci_bus, slices, recovery_action;
	uint32_t min_mw, max_mw, idle_mw, limit_mw, load_mw, draw_mw;
	uint32_t is_lost, refuses_limits, ignores_limits, lacks_persistence, overdraws;
	uint32_t uncorrected, corrected_per_s, lifetime_errors, is_sram_failing, is_remap_pending, has_remap_failed;
	uint32_t retires_pages, retired_pages, nvlinks, pcie_width, slowdown;
	uint32_t has_old_driver; /* It lacks the recovery action field, and refuses queries when a reset is due. */
	uint32_t fabric_state, fabric_status;
	uint32_t external_mw; /* a limit that is set out of band, as by a BMC */
	int64_t action_until_ns; /* when one of the two recovery actions that need no reset may clear */
	double since_mj[TICKS + 1]; /* the energy spent since the latest tick, and since each of those before it */
};

struct board {
	uint32_t version, count, is_hung, driver_loads, is_stalled, is_mismatched;
	int64_t settled_ns;
	int64_t busy_until_ns; /* A job holds the driver's lock, so every call waits. */
	uint32_t start_ms, read_us, write_us;
	struct gpu gpus[MAX_GPUS];
};

struct pci_info {
	char legacy_id[16];
	unsigned domain, bus, device, device_id, subsystem_id;
	char id[32];
};

struct field_value {
	unsigned id, scope;
	long long timestamp, latency_us;
	unsigned type, status;
	union { unsigned number; double widest; } value;
};

struct utilization {
	unsigned gpu, memory;
};

struct sram_status {
	unsigned version;
	unsigned long long counts[11];
	unsigned is_threshold_exceeded;
};

struct fabric_info {
	unsigned version;
	unsigned char cluster[16];
	unsigned status, clique, state, health;
};

/* A handle is 1 + the GPU's index, plus 256 times (1 + the slice) for a MIG device. */
typedef uintptr_t handle_t;

static int sessions, in_use = -1;
static uint32_t driver_loads_at_init;

static uint32_t enforced_mw(const struct gpu *gpu)
{
	return gpu->external_mw && gpu->external_mw < gpu->limit_mw ? gpu->external_mw : gpu->limit_mw;
}

static uint32_t busy_mw(const struct gpu *gpu)
{
	return gpu->load_mw < enforced_mw(gpu) || gpu->overdraws ? gpu->load_mw : enforced_mw(gpu);
}

static double spent_mj(const struct gpu *gpu, int64_t from_ns, int64_t now_ns)
{
	int64_t until_ns = gpu->load_until_ns < now_ns ? gpu->load_until_ns : now_ns;
	int64_t busy_ns = until_ns > from_ns && !gpu->is_lost ? until_ns - from_ns : 0;

	return ((double) busy_mw(gpu) * busy_ns + (double) gpu->idle_mw * (now_ns - from_ns - busy_ns)) / 1e9;
}

/* Brings energy and draw up to the present. Nothing runs between calls, so this is the whole power model. */
void emulated_settle(struct board *board)
{
	struct timespec clock;

	clock_gettime(CLOCK_MONOTONIC, &clock);
	int64_t now_ns = clock.tv_sec * 1000000000LL + clock.tv_nsec;
	int64_t from_ns = board->settled_ns ? board->settled_ns : now_ns;

	for (unsigned i = 0; i < board->count && i < MAX_GPUS; i++) {
		struct gpu *gpu = &board->gpus[i];
		double new_mj = spent_mj(gpu, from_ns, now_ns);

		gpu->energy_mj += new_mj;
		for (int age = TICKS; age >= 0; age--) {
			int64_t tick = now_ns / TICK_NS - age, age_before = board->settled_ns / TICK_NS - tick;

			gpu->since_mj[age] = age_before >= 0 && age_before <= age ? gpu->since_mj[age_before] + new_mj :
										    spent_mj(gpu, tick * TICK_NS, now_ns);
		}
		gpu->corrected += (double) gpu->corrected_per_s * (now_ns - from_ns) / 1e9;
		gpu->draw_mw = gpu->load_until_ns > now_ns && !gpu->is_lost ? busy_mw(gpu) : gpu->idle_mw;
		if (gpu->action_until_ns && gpu->action_until_ns < now_ns &&
		    (gpu->recovery_action == RECOVER_IMEX || (gpu->recovery_action == DRAIN_PEERS && gpu->load_until_ns < now_ns)))
			gpu->recovery_action = gpu->action_until_ns = 0;
	}
	board->settled_ns = now_ns;
}

static int open_beside(const char *name, int flags)
{
	char path[PATH_MAX];
	Dl_info self;
	const char *slash;

	if (!dladdr((void *) open_beside, &self) || !(slash = strrchr(self.dli_fname, '/')))
		return -1;
	snprintf(path, sizeof(path), "%.*s/%s", (int) (slash - self.dli_fname), self.dli_fname, name);
	return open(path, flags | O_CLOEXEC);
}

/* Returns the locked file, or -1. Waits for as long as the driver is hung or busy, as a real call would. */
static int open_board(struct board *board, int lock)
{
	for (;; usleep(50000)) {
		int file = open_beside("board", lock == LOCK_EX ? O_RDWR : O_RDONLY);

		if (file < 0)
			return -1;
		if (flock(file, lock) || pread(file, board, sizeof(*board), 0) != sizeof(*board) ||
		    board->version != BOARD_VERSION || board->count > MAX_GPUS) {
			close(file);
			return -1;
		}
		emulated_settle(board);
		if (!board->is_hung && board->busy_until_ns <= board->settled_ns)
			return file;
		close(file);
	}
}

static int check_session(int file, const struct board *board)
{
	if (file < 0)
		return DRIVER_NOT_LOADED;
	return sessions && board->driver_loads == driver_loads_at_init ? SUCCESS : UNINITIALIZED;
}

static int read_board(struct board *board)
{
	int file = open_board(board, LOCK_SH);

	if (file >= 0) {
		close(file);
		if (board->read_us)
			usleep(board->read_us);
	}
	return check_session(file, board);
}

static int check_handle(const struct board *board, handle_t handle)
{
	if (!(handle & 255) || (handle & 255) > board->count)
		return INVALID_ARGUMENT;
	return board->gpus[(handle & 255) - 1].is_lost ? GPU_IS_LOST : SUCCESS;
}

static int read_gpu(handle_t handle, const void *out, struct gpu *gpu)
{
	struct board board;
	int status = read_board(&board);

	if (!status)
		status = out ? check_handle(&board, handle) : INVALID_ARGUMENT;
	if (!status)
		*gpu = board.gpus[(handle & 255) - 1];
	return status;
}

#define READ_GPU(handle, out) \
	struct gpu gpu; \
	int status = read_gpu(handle, out, &gpu); \
	if (status) \
		return status

#define GETTER_WITH_STATUS(name, type, value, result) \
	int name(handle_t handle, type *out) \
	{ \
		READ_GPU(handle, out); \
		*out = (value); \
		return (result); \
	}
#define GETTER(name, type, value) GETTER_WITH_STATUS(name, type, value, SUCCESS)

#define PRINT_OUT(...) ((unsigned) snprintf(out, size, __VA_ARGS__) < size ? SUCCESS : INSUFFICIENT_SIZE)
#define TEXT_GETTER(name, result) \
	int name(handle_t handle, char *out, unsigned size) \
	{ \
		READ_GPU(handle, out); \
		return (result); \
	}

/* A device cgroup refuses the GPU's device file. `dev`, beside this library, is for a link to /dev. */
static int is_forbidden(const struct gpu *gpu)
{
	char name[32];

	snprintf(name, sizeof(name), "dev/nvidia%u", gpu->minor);
	int file = open_beside(name, O_RDONLY);

	if (file < 0)
		return errno == EPERM || errno == EACCES;
	close(file);
	return 0;
}

int nvmlInitWithFlags(unsigned flags)
{
	struct board board;

	(void) flags;
	if (read_board(&board) == DRIVER_NOT_LOADED)
		return DRIVER_NOT_LOADED;
	if (board.is_mismatched)
		return VERSION_MISMATCH;
	/* A GPU cannot be reset while a process has it open. reset.py asks for this lock. */
	if (in_use < 0 && (in_use = open_beside(".", O_RDONLY)) >= 0) {
		/* The GPUs must be started, unless another process has them open. */
		if (board.start_ms && !flock(in_use, LOCK_EX | LOCK_NB))
			usleep(board.start_ms * 1000);
		flock(in_use, LOCK_SH);
	}
	driver_loads_at_init = board.driver_loads;
	sessions++;
	return SUCCESS;
}

int nvmlInit_v2(void)
{
	return nvmlInitWithFlags(0);
}

int nvmlShutdown(void)
{
	if (!sessions)
		return UNINITIALIZED;
	if (!--sessions) {
		close(in_use);
		in_use = -1;
	}
	return SUCCESS;
}

const char *nvmlErrorString(int status)
{
	return status ? "Emulated NVML error" : "Success";
}

int nvmlDeviceGetCount_v2(unsigned *count)
{
	struct board board;
	int status = count ? read_board(&board) : INVALID_ARGUMENT;

	if (!status)
		*count = board.count;
	return status;
}

int nvmlDeviceGetHandleByIndex_v2(unsigned index, handle_t *out)
{
	READ_GPU(index < MAX_GPUS ? index + 1 : 0, out);
	*out = index + 1;
	return is_forbidden(&gpu) ? NO_PERMISSION : SUCCESS;
}

int nvmlDeviceGetHandleByUUID(const char *uuid, handle_t *out)
{
	struct board board;
	int status = uuid && out ? read_board(&board) : INVALID_ARGUMENT;

	for (unsigned i = 0; !status && i < board.count; i++)
		status = check_handle(&board, i + 1); /* nvml.h: lost "if any GPU has fallen off the bus" */
	for (unsigned i = 0; !status && i < board.count; i++)
		if (!strncmp(board.gpus[i].uuid, uuid, sizeof(board.gpus[i].uuid)))
			return is_forbidden(&board.gpus[i]) ? NO_PERMISSION : check_handle(&board, *out = i + 1);
	return status ? status : NOT_FOUND;
}

int nvmlDeviceGetPciInfo_v3(handle_t handle, struct pci_info *out)
{
	READ_GPU(handle, out);
	*out = (struct pci_info) { .bus = gpu.pci_bus & 255 };
	snprintf(out->legacy_id, sizeof(out->legacy_id), "0000:%02X:00.0", out->bus);
	snprintf(out->id, sizeof(out->id), "00000000:%02X:00.0", out->bus);
	return SUCCESS;
}

TEXT_GETTER(nvmlDeviceGetUUID,
	    handle >> 8 ? PRINT_OUT("MIG-%.35s%x", gpu.uuid + 4, (unsigned) (handle >> 8)) : PRINT_OUT("%.47s", gpu.uuid))
TEXT_GETTER(nvmlDeviceGetName, PRINT_OUT("Emulated GPU"))
TEXT_GETTER(nvmlDeviceGetSerial, PRINT_OUT("EMU%.8s", gpu.uuid + 4))
TEXT_GETTER(nvmlDeviceGetVbiosVersion, PRINT_OUT("00.00.00.00.01"))
GETTER(nvmlDeviceGetIndex, unsigned, (handle & 255) - 1)
GETTER(nvmlDeviceGetMinorNumber, unsigned, gpu.minor)
GETTER(nvmlDeviceGetPersistenceMode, unsigned, !gpu.lacks_persistence)
GETTER(nvmlDeviceGetPowerManagementLimit, unsigned, gpu.limit_mw)
GETTER(nvmlDeviceGetEnforcedPowerLimit, unsigned, enforced_mw(&gpu))
GETTER(nvmlDeviceGetPowerManagementDefaultLimit, unsigned, gpu.max_mw)
GETTER(nvmlDeviceGetTotalEnergyConsumption, unsigned long long, gpu.energy_mj)
GETTER(nvmlDeviceGetMaxMigDeviceCount, unsigned, gpu.slices ? MAX_SLICES : 0)
GETTER(nvmlDeviceGetCurrPcieLinkWidth, unsigned, gpu.pcie_width)
GETTER(nvmlDeviceGetCurrentClocksEventReasons, unsigned long long,
       gpu.slowdown | (gpu.draw_mw == gpu.idle_mw ? IDLE : gpu.draw_mw < gpu.load_mw ? POWER_CAP : 0))
GETTER_WITH_STATUS(nvmlDeviceGetPowerUsage, unsigned, gpu.since_mj[TICKS] - gpu.since_mj[0] + 0.5,
		   gpu.has_old_driver && gpu.recovery_action ? RESET_REQUIRED : SUCCESS)
GETTER_WITH_STATUS(nvmlDeviceGetRetiredPagesPendingStatus, unsigned, gpu.is_remap_pending,
		   gpu.retires_pages ? SUCCESS : NOT_SUPPORTED)

int nvmlDeviceGetPowerManagementLimitConstraints(handle_t handle, unsigned *min_mw, unsigned *max_mw)
{
	READ_GPU(handle, min_mw ? max_mw : NULL);
	*min_mw = gpu.min_mw;
	*max_mw = gpu.max_mw;
	return SUCCESS;
}

int nvmlDeviceGetMigMode(handle_t handle, unsigned *current, unsigned *pending)
{
	READ_GPU(handle, current ? pending : NULL);
	*current = *pending = gpu.slices > 0;
	return SUCCESS;
}

int nvmlDeviceGetMigDeviceHandleByIndex(handle_t handle, unsigned index, handle_t *out)
{
	READ_GPU(handle, out);
	if (index >= gpu.slices)
		return index < MAX_SLICES ? NOT_FOUND : INVALID_ARGUMENT;
	*out = handle | (index + 1) << 8;
	return SUCCESS;
}

int nvmlDeviceGetFieldValues(handle_t handle, int count, struct field_value *fields)
{
	READ_GPU(handle, fields);
	for (int i = 0; i < count; i++) {
		fields[i].status = fields[i].id == RECOVERY_ACTION_FIELD && !gpu.has_old_driver ? SUCCESS : NOT_SUPPORTED;
		fields[i].type = UNSIGNED_INT_VALUE;
		fields[i].value.number = gpu.recovery_action;
	}
	return SUCCESS;
}

int nvmlSystemGetDriverVersion(char *out, unsigned size)
{
	return out ? PRINT_OUT("emulated") : INVALID_ARGUMENT;
}

/* A concave curve, as real GPUs have: the last watts buy the least. Its square root is taken by hand, to need no libm. */
double emulated_speed(const struct gpu *gpu)
{
	uint32_t limit_mw = enforced_mw(gpu);
	double share = limit_mw > gpu->idle_mw ? (double) (limit_mw - gpu->idle_mw) / (gpu->max_mw - gpu->idle_mw) : 0;
	double speed = 1;

	for (int i = 0; i < 12; i++)
		speed = (speed + share / speed) / 2;
	return speed * (gpu->slowdown & HW_SLOWDOWN ? 0.5 : gpu->slowdown & (SW_THERMAL | CLOCK_SETTING) ? 0.7 : 1);
}

#define CLOCK_GETTER(name, mhz) \
	int name(handle_t handle, unsigned kind, unsigned *out) \
	{ \
		READ_GPU(handle, out); \
		*out = (mhz); \
		return kind == SM_CLOCK ? SUCCESS : NOT_SUPPORTED; \
	}

CLOCK_GETTER(nvmlDeviceGetClockInfo, gpu.draw_mw == gpu.idle_mw ? IDLE_MHZ : TOP_MHZ * emulated_speed(&gpu))
CLOCK_GETTER(nvmlDeviceGetMaxClockInfo, TOP_MHZ)

int nvmlDeviceGetUtilizationRates(handle_t handle, struct utilization *out)
{
	READ_GPU(handle, out);
	out->gpu = out->memory = gpu.draw_mw == gpu.idle_mw ? 0 : 100;
	return gpu.slices ? NOT_SUPPORTED : SUCCESS;
}

int nvmlDeviceGetTotalEccErrors(handle_t handle, unsigned kind, unsigned counter, unsigned long long *out)
{
	struct board board;

	while (!read_board(&board) && board.is_stalled)
		usleep(50000);
	READ_GPU(handle, out);
	*out = (kind == CORRECTED ? gpu.corrected : gpu.uncorrected) + (counter == VOLATILE ? 0 : gpu.lifetime_errors);
	return SUCCESS;
}

int nvmlDeviceGetSramEccErrorStatus(handle_t handle, struct sram_status *out)
{
	READ_GPU(handle, out);
	if (out->version != SRAM_STATUS_V1)
		return WRONG_STRUCT;
	*out = (struct sram_status) { SRAM_STATUS_V1, { gpu.lifetime_errors }, gpu.is_sram_failing };
	return gpu.retires_pages ? NOT_SUPPORTED : SUCCESS;
}

int nvmlDeviceGetRemappedRows(handle_t handle, unsigned *corrected, unsigned *uncorrected, unsigned *pending,
			      unsigned *failed)
{
	READ_GPU(handle, corrected && uncorrected && pending ? failed : NULL);
	if (gpu.retires_pages || gpu.slices)
		return NOT_SUPPORTED;
	*corrected = 0;
	*uncorrected = gpu.lifetime_errors;
	*pending = gpu.is_remap_pending;
	*failed = gpu.has_remap_failed;
	return SUCCESS;
}

int nvmlDeviceGetRetiredPages(handle_t handle, unsigned cause, unsigned *count, unsigned long long *addresses)
{
	READ_GPU(handle, count);
	unsigned room = *count;

	if (!gpu.retires_pages)
		return NOT_SUPPORTED;
	*count = (gpu.retired_pages + cause) / 2; /* The two causes share them. */
	if (*count > room)
		return INSUFFICIENT_SIZE;
	for (unsigned i = 0; addresses && i < *count; i++)
		addresses[i] = 2 * i + cause;
	return SUCCESS;
}

int nvmlDeviceGetNvLinkState(handle_t handle, unsigned link, unsigned *out)
{
	READ_GPU(handle, link < NVLINKS ? out : NULL);
	*out = link < gpu.nvlinks && !gpu.slices;
	return SUCCESS;
}

int nvmlDeviceGetGpuFabricInfoV(handle_t handle, struct fabric_info *out)
{
	READ_GPU(handle, out);
	if (out->version != FABRIC_INFO_V2)
		return WRONG_STRUCT;
	*out = (struct fabric_info) { .version = FABRIC_INFO_V2, .status = gpu.fabric_status, .state = gpu.fabric_state };
	return SUCCESS;
}

static int set_limit(int file, struct board *board, struct gpu *gpu, unsigned limit_mw)
{
	struct stat owner;

	/* Real NVML wants root. The lab's owner stands in, so that a lab needs no privileges. */
	if (fstat(file, &owner) || (geteuid() && geteuid() != owner.st_uid))
		return NO_PERMISSION;
	if (gpu->refuses_limits)
		return NOT_SUPPORTED;
	if (limit_mw < gpu->min_mw || limit_mw > gpu->max_mw)
		return INVALID_ARGUMENT;
	if (!gpu->ignores_limits)
		gpu->limit_mw = limit_mw;
	return pwrite(file, board, sizeof(*board), 0) == sizeof(*board) ? SUCCESS : DRIVER_NOT_LOADED;
}

int nvmlDeviceSetPowerManagementLimit(handle_t handle, unsigned limit_mw)
{
	struct board board;
	int file = open_board(&board, LOCK_EX);
	int status = check_session(file, &board);

	if (!status)
		status = handle >> 8 ? INVALID_ARGUMENT : check_handle(&board, handle);
	if (!status)
		status = set_limit(file, &board, &board.gpus[handle - 1], limit_mw);
	if (file >= 0)
		close(file);
	if (!status)
		usleep(board.write_us);
	return status;
}
