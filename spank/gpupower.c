/*
 * Adds the job options, such as --gpu-power, to sbatch, srun and salloc, announces each job to its node's agent,
 * and shows each task its cap. Before Slurm 23.02 it also makes up for a prolog that slurmd has skipped.
 *
 * Slurm carries the options to the job-submit filter and to the prolog, which check them. A check here
 * stops only mistakes, since this code runs in the user's own process, and it would not know the range.
 *
 * The options are declared in slurm_power/config/job_options.py. compile_plugin in setup/hooks.py passes them in
 * as the macro JOB_OPTIONS, so build this file with `slurm-power install`.
 *
 * plugstack.conf: optional /path/to/gpupower.so run_dir=/run/slurm-power
 */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <poll.h>
#include <signal.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <sys/wait.h>
#include <unistd.h>

#include <slurm/spank.h>

/* A package holds a build for each release in which all that we use of spank.h is the same: see setup/hooks.py. */
#ifdef FOR_RELEASE
#undef SLURM_VERSION_NUMBER
#define SLURM_VERSION_NUMBER FOR_RELEASE
#endif

SPANK_PLUGIN(gpupower, 1)

#define OWN "_SLURM_SPANK_OPTION_gpupower_"
#define INHERITED "SLURM_SPANK_" OWN
#define COPY "gpupower_"
#define JOB_FILE_VERSION 1
#define ANNOUNCEMENT_VERSION 1
#define MAX_VALUE_BYTES 1024
#define EXTERN_STEP 0xfffffffc
#define LATE_PROLOG "late-prolog"
#define LATE_PROLOG_START_S 120
#define LATE_PROLOG_REFUSES 75
#define SIGNAL_WAIT_MS 30000
#define MAX_STEPD_FILES 1024

#define TEXT(number) #number
#define TEXT_OF(macro) TEXT(macro)

/* For `slurm-power doctor`: Slurm passes over an optional plugin from another release without a word. */
const char built_for[] = "gpupower built for Slurm " TEXT_OF(SLURM_VERSION_NUMBER);

#ifndef JOB_OPTIONS
#error "JOB_OPTIONS is not defined; build this plugin with `slurm-power install`"
#endif

#define OPTION(name, flag, argument, help, task_variable) \
	{ { flag, argument, help, 1, 0, NULL }, OWN name, INHERITED name, COPY name, task_variable, "", "" },

static struct {
	struct spank_option spank;
	/* The variables in which Slurm passes the option on, and from which it reads it back. */
	const char *own_variable, *inherited_variable, *copy_variable;
	const char *task_variable;
	/* In slurmstepd, what the step was given. */
	char step_value[MAX_VALUE_BYTES + 1];
	/* In a task, what the agent has granted its job. Empty if nothing. */
	char granted[16];
} options[] = { JOB_OPTIONS };

#define OPTION_COUNT ((int) (sizeof(options) / sizeof(options[0])))

/* The step's tasks must not run. Slurm would ignore an optional plugin's error. */
static int is_step_refused;
static int was_step_held;

/*
 * sbatch lets these variables outrank #SBATCH lines. Left in place, they would give every part of a
 * heterogeneous job the first part's cap, and a job submitted from another job that job's cap.
 */
static void forget_variables(int which)
{
	unsetenv(options[which].own_variable);
	unsetenv(options[which].inherited_variable);
}

static int on_option(int which, const char *value, int remote)
{
	const char *jobs = getenv(options[which].inherited_variable);

	if (remote) {
		snprintf(options[which].step_value, sizeof(options[which].step_value), "%s", value ? value : "");
		return 0;
	}
	/* Here too, for when the filter is off: with 128 kB the prolog cannot start, and Slurm drains the node. */
	if (value && strlen(value) > MAX_VALUE_BYTES) {
		slurm_error("slurm-power: --%s has over %d characters; see --help for its values",
			    options[which].spank.name, MAX_VALUE_BYTES);
		return -1;
	}
	if (spank_context() == S_CTX_ALLOCATOR)
		forget_variables(which);
	else if (getenv("SLURM_JOB_ID") && !(jobs && value && !strcmp(jobs, value)))
		/* A step cannot have a cap of its own, and its user should not think that it has. */
		slurm_info("slurm-power: --%s has no effect inside a job; give it to sbatch or salloc",
			   options[which].spank.name);
	return 0;
}

int slurm_spank_init(spank_t spank, int argc, char **argv)
{
	(void) argc;
	(void) argv;
	for (int which = 0; which < OPTION_COUNT; which++) {
		options[which].spank.val = which;
		options[which].spank.cb = on_option;
		/* sbatch and salloc ignore a static spank_options table. */
		spank_option_register(spank, &options[which].spank);
		if (spank_context() == S_CTX_ALLOCATOR)
			forget_variables(which);
	}
	return 0;
}

/*
 * If any plugin has a prolog or an epilog of its own, slurmd hides all options from the site's script of that kind.
 * It passes other variables on. A copy always says what the filter is shown, so one from the environment has no effect.
 */
static void copy_options(spank_t spank)
{
	for (int which = 0; which < OPTION_COUNT; which++) {
		char value[MAX_VALUE_BYTES + 1];

		if (spank_job_control_getenv(spank, options[which].own_variable, value, sizeof(value)) == ESPANK_SUCCESS)
			spank_job_control_setenv(spank, options[which].copy_variable, value, 1);
		else
			spank_job_control_unsetenv(spank, options[which].copy_variable);
	}
}

/* The job's file in one of the agent's folders. Returns 0 if there is no such path. */
static int job_path(char path[PATH_MAX], spank_t spank, int argc, char **argv, const char *node, const char *folder)
{
	const char *run_dir = "/run/slurm-power";
	uint32_t job_id;

	for (int i = 0; i < argc; i++)
		if (!strncmp(argv[i], "run_dir=", 8))
			run_dir = argv[i] + 8;
	if (!node || strchr(node, '/') || spank_get_item(spank, S_JOB_ID, &job_id) != ESPANK_SUCCESS)
		return 0;
	return snprintf(path, PATH_MAX, "%s/node/%s/%s/%u", run_dir, node, folder, job_id) < PATH_MAX;
}

/* Only a hint, which spares slurmctld a question about each job that has no GPU. */
static int may_have_gpus(spank_t spank)
{
	char first;

	/* Just after slurmctld has restarted, 22.05 tells a node nothing of a job's GPUs. */
	if (SLURM_VERSION_NUMBER < SLURM_VERSION_NUM(23, 2, 0))
		return 1;
	return spank_getenv(spank, "SLURM_JOB_GPUS", &first, 1) != ESPANK_ENV_NOEXIST ||
	       spank_getenv(spank, "SLURM_STEP_GPUS", &first, 1) != ESPANK_ENV_NOEXIST;
}

static int write_announcement(int file, spank_t spank)
{
	int is_whole = dprintf(file, "%d", ANNOUNCEMENT_VERSION) > 0;

	for (int which = 0; which < OPTION_COUNT; which++) {
		char jobs[MAX_VALUE_BYTES + 1];
		/* The job's own option outranks that of a step inside it. */
		int is_inherited =
			spank_getenv(spank, options[which].inherited_variable, jobs, sizeof(jobs)) == ESPANK_SUCCESS;
		const char *value = is_inherited ? jobs : options[which].step_value;

		if (*value)
			is_whole &= dprintf(file, "%cSPANK_%s=%s", '\0', options[which].own_variable, value) > 0;
	}
	return is_whole;
}

/* The job's first step leaves a file, by which the agent finds a job that no prolog has told it of. */
static void announce(spank_t spank, const char *path)
{
	char draft[PATH_MAX + 16];
	int file;

	if (!may_have_gpus(spank) || !access(path, F_OK))
		return;
	snprintf(draft, sizeof(draft), "%s.%d", path, (int) getpid());
	if ((file = open(draft, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0600)) < 0)
		return;
	if (write_announcement(file, spank) && link(draft, path))
		slurm_debug("slurm-power: %s was not made: %m", path);
	close(file);
	unlink(draft);
}

#if SLURM_VERSION_NUMBER < SLURM_VERSION_NUM(23, 2, 0)
/* Runs the launcher that lies beside this plugin, and copies what it says to slurmd's log. Returns its wait status. */
static int run_late_prolog(const char *ended_run)
{
	char launcher[PATH_MAX], line[1024];
	const char *slash;
	int ends[2], status = 0;
	sigset_t none;
	Dl_info plugin;
	FILE *output;
	pid_t child;

	if (!dladdr(built_for, &plugin) || !(slash = strrchr(plugin.dli_fname, '/')) || pipe2(ends, O_CLOEXEC))
		return 0;
	snprintf(launcher, sizeof(launcher), "%.*s/" LATE_PROLOG, (int) (slash - plugin.dli_fname), plugin.dli_fname);
	if (!(child = fork())) {
		sigemptyset(&none);
		sigprocmask(SIG_SETMASK, &none, NULL);
		signal(SIGALRM, SIG_DFL);
		alarm(LATE_PROLOG_START_S); /* It lifts this only to wait for the site's prolog. */
		dup2(ends[1], STDOUT_FILENO);
		dup2(ends[1], STDERR_FILENO);
		execl(launcher, launcher, ended_run, (char *) NULL);
		_exit(127);
	}
	close(ends[1]);
	if ((output = fdopen(ends[0], "r"))) {
		while (fgets(line, sizeof(line), output))
			slurm_info("slurm-power: %.*s", (int) strcspn(line, "\n"), line);
		fclose(output);
	} else {
		close(ends[0]);
	}
	while (child > 0 && waitpid(child, &status, 0) < 0 && errno == EINTR)
		continue;
	return status;
}

/*
 * This slurmd can take a restarted job for its ended run, and skip the prolog. Our epilog leaves the file, and our
 * prolog removes it. SPANK's own prolog would not do: slurmd then hides all SPANK options from the site's Prolog.
 */
static void make_up_for_prolog(const char *ended_run)
{
	int status;

	if (access(ended_run, F_OK))
		return;
	was_step_held = 1;
	status = run_late_prolog(ended_run);
	is_step_refused = WIFEXITED(status) && WEXITSTATUS(status) == LATE_PROLOG_REFUSES;
	if (status && !is_step_refused)
		slurm_error("slurm-power: " LATE_PROLOG " ended with wait status %d; the step goes on", status);
}
#else
static void make_up_for_prolog(const char *ended_run)
{
	(void) ended_run;
}
#endif

/* This runs in the user's command, for each part of a job, and as root in slurmstepd before tasks. It never fails. */
int slurm_spank_init_post_opt(spank_t spank, int argc, char **argv)
{
	/* From slurmstepd's own environment, since the step's is the user's. */
	const char *node = getenv("SLURMD_NODENAME");
	char path[PATH_MAX];
	uint32_t step_id;

	if (spank_context() == S_CTX_ALLOCATOR || spank_context() == S_CTX_LOCAL)
		copy_options(spank);
	/* The extern step is not given the job's options. */
	if (spank_context() != S_CTX_REMOTE || spank_get_item(spank, S_JOB_STEPID, &step_id) != ESPANK_SUCCESS ||
	    step_id == EXTERN_STEP)
		return 0;
	if (job_path(path, spank, argc, argv, node, "ended"))
		make_up_for_prolog(path);
	if (!is_step_refused && job_path(path, spank, argc, argv, node, "announced"))
		announce(spank, path);
	return 0;
}

/* The agent writes a version, and then the value that it has granted for each option, in the table's order. */
static void read_job_file(spank_t spank, int argc, char **argv)
{
	char path[PATH_MAX];
	FILE *file;
	int version;

	/* The name is from slurmstepd's own environment, since this runs as root. */
	if (!job_path(path, spank, argc, argv, getenv("SLURMD_NODENAME"), "jobs") || !(file = fopen(path, "re")))
		return;
	if (fscanf(file, "%9d", &version) == 1 && version == JOB_FILE_VERSION)
		for (int which = 0; which < OPTION_COUNT; which++)
			if (fscanf(file, " %15[0-9a-z]", options[which].granted) != 1)
				break;
	fclose(file);
}

/* This runs in each task just after the fork, and so before a plugin such as pyxis takes it into a container. */
int slurm_spank_task_init_privileged(spank_t spank, int argc, char **argv)
{
	read_job_file(spank, argc, argv);
	/* proctrack/linuxproc sends no signal to a process that is still named slurmstepd. */
	if (was_step_held)
		prctl(PR_SET_NAME, "held-task");
	return 0;
}

/*
 * slurmstepd keeps a signal for a held step until it has started the tasks, seconds too late if srun has gone.
 * A task has inherited the connection on which slurmd waits for the answer, so it waits until slurmd hangs up.
 */
static void wait_for_kept_signals(spank_t spank)
{
	char mark[16];
	uint32_t job_id;

	if (spank_get_item(spank, S_JOB_ID, &job_id) != ESPANK_SUCCESS)
		return;
	snprintf(mark, sizeof(mark), "_%u.", job_id); /* A step's socket is named NODE_JOB.STEP. */
	for (int file = 0; file < MAX_STEPD_FILES; file++) {
		struct sockaddr_un own = { 0 }, peer;
		socklen_t own_size = sizeof(own) - 1, peer_size = sizeof(peer);
		struct pollfd hangup = { .fd = file };

		if (!getsockname(file, (struct sockaddr *) &own, &own_size) && own.sun_family == AF_UNIX &&
		    strstr(own.sun_path, mark) && !getpeername(file, (struct sockaddr *) &peer, &peer_size))
			poll(&hangup, 1, SIGNAL_WAIT_MS);
	}
}

/* This runs as the job's user. A missing variable is no reason to lose a task. */
int slurm_spank_task_init(spank_t spank, int argc, char **argv)
{
	(void) argc;
	(void) argv;
	if (is_step_refused) {
		slurm_error("slurm-power: this task does not start, since the job's prolog has failed or its run is over");
		_exit(1);
	}
	if (was_step_held)
		wait_for_kept_signals(spank);
	for (int which = 0; which < OPTION_COUNT; which++) {
		/* A job that was submitted from another job has inherited that one's value. */
		spank_unsetenv(spank, options[which].task_variable);
		if (*options[which].granted)
			spank_setenv(spank, options[which].task_variable, options[which].granted, 1);
	}
	return 0;
}
