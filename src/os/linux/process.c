/* The process, its clocks and its threads. */
#include "os/os.h"

#include <errno.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

enum { MILLISECOND_NANOSECONDS = 1000000, SECOND_NANOSECONDS = 1000000000 };

const char *rc_os_describe(int error) {
    static _Thread_local char text[128];
    return strerror_r(error, text, sizeof text);
}

bool rc_os_is_full(int error) { return error == ENOSPC || error == EDQUOT || error == EFBIG; }

int rc_os_process(void) { return getpid(); }

bool rc_os_around_fork(void (*before)(void), void (*in_parent)(void), void (*in_child)(void)) {
    return pthread_atfork(before, in_parent, in_child) == 0;
}

bool rc_os_variable(const char *name, char *value, size_t room_bytes) {
    const char *found = secure_getenv(name);
    return found && *found && (size_t)snprintf(value, room_bytes, "%s", found) < room_bytes;
}

static double read_clock(clockid_t clock) {
    struct timespec now = {0};
    (void)clock_gettime(clock, &now);
    return (double)now.tv_sec + ((double)now.tv_nsec * 1e-9);
}

double rc_now_seconds(void) { return read_clock(CLOCK_MONOTONIC); }
double rc_thread_seconds(void) { return read_clock(CLOCK_THREAD_CPUTIME_ID); }

/* --- Threads --------------------------------------------------------------------------------- */

void rc_mutex_lock(rc_mutex *mutex) { (void)pthread_mutex_lock(mutex); }
bool rc_mutex_try_lock(rc_mutex *mutex) { return pthread_mutex_trylock(mutex) == 0; }
void rc_mutex_unlock(rc_mutex *mutex) { (void)pthread_mutex_unlock(mutex); }

void rc_condition_wait(rc_condition *condition, rc_mutex *mutex) {
    /* NOLINTNEXTLINE(bugprone-spuriously-wake-up-functions): the caller loops */
    (void)pthread_cond_wait(condition, mutex);
}

bool rc_condition_wait_for(rc_condition *condition, rc_mutex *mutex, int milliseconds) {
    struct timespec deadline = {0};
    (void)clock_gettime(CLOCK_REALTIME, &deadline);
    deadline.tv_nsec += (long)milliseconds * MILLISECOND_NANOSECONDS;
    deadline.tv_sec += deadline.tv_nsec / SECOND_NANOSECONDS;
    deadline.tv_nsec %= SECOND_NANOSECONDS;
    return pthread_cond_timedwait(condition, mutex, &deadline) == 0;
}

void rc_condition_signal(rc_condition *condition) { (void)pthread_cond_signal(condition); }

void rc_run_once(rc_once *once, void (*run)(void)) { (void)pthread_once(once, run); }

static void *run_thread(void *argument) {
    const rc_thread *thread = argument;
    thread->run(thread->argument);
    return NULL;
}

/* The new thread starts with signals blocked. So Ctrl-C reaches a thread that can act on it, and a
 * write past RLIMIT_FSIZE fails with EFBIG while its SIGXFSZ stays pending. SIGSEGV and SIGBUS stay
 * unblocked, or a crash would bypass the application's handler. */
int rc_thread_start(rc_thread *thread, const char *name) {
    sigset_t blocked;
    sigset_t before;
    (void)sigfillset(&blocked);
    (void)sigdelset(&blocked, SIGSEGV);
    (void)sigdelset(&blocked, SIGBUS);
    (void)pthread_sigmask(SIG_BLOCK, &blocked, &before);
    int error = pthread_create(&thread->handle, NULL, run_thread, thread);
    (void)pthread_sigmask(SIG_SETMASK, &before, NULL);
    if (!error) (void)pthread_setname_np(thread->handle, name);
    return -error;
}

void rc_thread_join(rc_thread *thread) { (void)pthread_join(thread->handle, NULL); }

uintptr_t rc_this_thread(void) { return (uintptr_t)pthread_self(); }
