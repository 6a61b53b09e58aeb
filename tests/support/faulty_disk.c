/* Preloaded into a test's process: makes the disk tier's reads and writes misbehave on request. */
#define _GNU_SOURCE
#include <errno.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <sys/uio.h>
#include <unistd.h>

enum { PAGE_BYTES = 4096, SLOW_MICROSECONDS = 20000, STUCK_MICROSECONDS = 300000 };

/* In the order of `Fault` in disk_faults.py. */
typedef enum fault { NONE, FULL, FAIL, SHORT, CHANGE, SLOW, CTRL_C, KILL, CUT } fault;

typedef struct plan {
    atomic_int fault, calls_before, calls_left, injected;
} plan;

static plan plans[2]; /* for reads, and for writes */

/* After `before` more calls, the next `count` have the fault. */
void inject(int writes, int kind, int before, int count) {
    plan *chosen = &plans[writes != 0];
    chosen->calls_before = before;
    chosen->calls_left = count;
    chosen->injected = 0;
    chosen->fault = kind;
}

int injected(int writes) { return plans[writes != 0].injected; }

static fault next_fault(bool writes) {
    char thread[16] = "";
    plan *chosen = &plans[writes];
    (void)prctl(PR_GET_NAME, thread);
    if (strncmp(thread, "recoup-", strlen("recoup-")) != 0 || chosen->fault == NONE ||
        chosen->calls_before-- > 0 || chosen->calls_left-- <= 0)
        return NONE;
    chosen->injected++;
    return (fault)chosen->fault;
}

static ssize_t move(long call, int descriptor, const struct iovec *parts, int count, off_t offset) {
    fault kind = next_fault(call == SYS_pwritev);
    if (kind == FULL || kind == FAIL) {
        errno = kind == FULL ? ENOSPC : EIO;
        return -1;
    }
    if (kind == KILL) (void)kill(getpid(), SIGKILL);
    if (kind == CUT && ftruncate(descriptor, 0) != 0) return -1;
    /* By now the training thread has caught up, and waits. */
    if (kind == CTRL_C && plans[call == SYS_pwritev].injected == 3) (void)kill(getpid(), SIGINT);
    if (kind == SLOW || kind == CTRL_C)
        (void)usleep(kind == SLOW ? SLOW_MICROSECONDS : STUCK_MICROSECONDS);
    struct iovec page = {parts->iov_base, PAGE_BYTES};
    bool is_short = (kind == SHORT || kind == CTRL_C) && parts->iov_len > PAGE_BYTES;
    ssize_t moved =
        syscall(call, descriptor, is_short ? &page : parts, is_short ? 1 : count, offset, 0);
    if (kind == CHANGE && call == SYS_preadv && moved > 0)
        ((char *)parts->iov_base)[parts->iov_len / 2] ^= 1;
    return moved;
}

ssize_t preadv(int descriptor, const struct iovec *parts, int count, off_t offset) {
    return move(SYS_preadv, descriptor, parts, count, offset);
}

ssize_t pwritev(int descriptor, const struct iovec *parts, int count, off_t offset) {
    return move(SYS_pwritev, descriptor, parts, count, offset);
}

ssize_t preadv64(int descriptor, const struct iovec *parts, int count, off64_t offset) {
    return preadv(descriptor, parts, count, offset);
}

ssize_t pwritev64(int descriptor, const struct iovec *parts, int count, off64_t offset) {
    return pwritev(descriptor, parts, count, offset);
}
