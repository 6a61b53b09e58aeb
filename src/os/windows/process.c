/* The process, its clocks and its threads. */
#include "os/windows/win32.h"

#include <process.h>
#include <string.h>

int rc_win32_error(void) {
    switch (GetLastError()) {
    case ERROR_FILE_NOT_FOUND:
    case ERROR_PATH_NOT_FOUND:
    case ERROR_INVALID_DRIVE:
    case ERROR_BAD_NETPATH:
    case ERROR_BAD_NET_NAME:
        return -ENOENT;
    case ERROR_ACCESS_DENIED:
    case ERROR_SHARING_VIOLATION:
    case ERROR_LOCK_VIOLATION:
        return -EACCES;
    case ERROR_FILE_EXISTS:
        return -EEXIST;
    case ERROR_WRITE_PROTECT:
        return -EROFS;
    case ERROR_DISK_FULL:
    case ERROR_HANDLE_DISK_FULL:
    case ERROR_DISK_QUOTA_EXCEEDED:
        return -ENOSPC;
    case ERROR_FILE_TOO_LARGE:
    case ERROR_FILE_SYSTEM_LIMITATION:
        return -EFBIG;
    case ERROR_NOT_ENOUGH_MEMORY:
    case ERROR_OUTOFMEMORY:
    case ERROR_COMMITMENT_LIMIT:
        return -ENOMEM;
    case ERROR_FILENAME_EXCED_RANGE:
    case ERROR_INSUFFICIENT_BUFFER:
        return -ENAMETOOLONG;
    case ERROR_INVALID_PARAMETER:
    case ERROR_INVALID_NAME:
    case ERROR_NO_UNICODE_TRANSLATION:
        return -EINVAL;
    /* Direct I/O could not lock the caller's memory. */
    case ERROR_NOACCESS:
    case ERROR_INVALID_USER_BUFFER:
    case ERROR_WORKING_SET_QUOTA:
    case ERROR_NO_SYSTEM_RESOURCES:
        return -EFAULT;
    case ERROR_INVALID_HANDLE:
        return -EBADF;
    default:
        return -EIO;
    }
}

bool rc_win32_widen(const char *text, wchar_t *wide) {
    return MultiByteToWideChar(CP_UTF8, MB_ERR_INVALID_CHARS, text, -1, wide, RC_PATH_BYTES) > 0;
}

bool rc_win32_narrow(const wchar_t *wide, char *text, size_t room_bytes) {
    return WideCharToMultiByte(CP_UTF8, 0, wide, -1, text, (int)room_bytes, NULL, NULL) > 0;
}

const char *rc_os_describe(int error) {
    /* The C library says "Not enough space", which reads like a full drive. */
    if (error == ENOMEM) return "Not enough memory; the paging file may be too small";
    return strerror(error); /* its buffer is per thread on Windows */
}

bool rc_os_is_full(int error) { return error == ENOSPC || error == EFBIG; }

int rc_os_process(void) { return (int)GetCurrentProcessId(); }

bool rc_os_around_fork(void (*before)(void), void (*in_parent)(void), void (*in_child)(void)) {
    (void)before;
    (void)in_parent;
    (void)in_child;
    return true;
}

bool rc_os_variable(const char *name, char *value, size_t room_bytes) {
    wchar_t wide_name[RC_PATH_BYTES];
    wchar_t found[RC_PATH_BYTES];
    if (!rc_win32_widen(name, wide_name)) return false;
    DWORD length = GetEnvironmentVariableW(wide_name, found, RC_PATH_BYTES);
    return length > 0 && length < RC_PATH_BYTES && rc_win32_narrow(found, value, room_bytes);
}

double rc_now_seconds(void) {
    LARGE_INTEGER ticks;
    LARGE_INTEGER ticks_per_second;
    (void)QueryPerformanceCounter(&ticks);
    (void)QueryPerformanceFrequency(&ticks_per_second);
    return (double)ticks.QuadPart / (double)ticks_per_second.QuadPart;
}

static double seconds_of(FILETIME time) {
    return 1e-7 * (double)(((uint64_t)time.dwHighDateTime << 32U) | time.dwLowDateTime);
}

/* This clock advances by about 16 ms at a time, so only sums of many readings are accurate. */
double rc_thread_seconds(void) {
    FILETIME created = {0};
    FILETIME exited = {0};
    FILETIME kernel = {0};
    FILETIME user = {0};
    (void)GetThreadTimes(GetCurrentThread(), &created, &exited, &kernel, &user);
    return seconds_of(kernel) + seconds_of(user);
}

/* --- Threads --------------------------------------------------------------------------------- */

_Static_assert(sizeof(SRWLOCK) == sizeof(rc_mutex) && sizeof(INIT_ONCE) == sizeof(rc_once) &&
                   sizeof(CONDITION_VARIABLE) == sizeof(rc_condition),
               "each is one pointer");

void rc_mutex_lock(rc_mutex *mutex) { AcquireSRWLockExclusive((SRWLOCK *)mutex); }
bool rc_mutex_try_lock(rc_mutex *mutex) { return TryAcquireSRWLockExclusive((SRWLOCK *)mutex); }
void rc_mutex_unlock(rc_mutex *mutex) { ReleaseSRWLockExclusive((SRWLOCK *)mutex); }

void rc_condition_wait(rc_condition *condition, rc_mutex *mutex) {
    (void)SleepConditionVariableSRW((CONDITION_VARIABLE *)condition, (SRWLOCK *)mutex, INFINITE, 0);
}

bool rc_condition_wait_for(rc_condition *condition, rc_mutex *mutex, int milliseconds) {
    return SleepConditionVariableSRW((CONDITION_VARIABLE *)condition, (SRWLOCK *)mutex,
                                     (DWORD)milliseconds, 0);
}

void rc_condition_signal(rc_condition *condition) {
    WakeConditionVariable((CONDITION_VARIABLE *)condition);
}

void rc_run_once(rc_once *once, void (*run)(void)) {
    BOOL is_first = FALSE;
    if (!InitOnceBeginInitialize((INIT_ONCE *)once, 0, &is_first, NULL) || !is_first) return;
    run();
    (void)InitOnceComplete((INIT_ONCE *)once, 0, NULL);
}

static unsigned __stdcall run_thread(void *argument) {
    const rc_thread *thread = argument;
    thread->run(thread->argument);
    return 0;
}

/* Windows handles Ctrl-C on a new thread, so there are no signals to block. */
int rc_thread_start(rc_thread *thread, const char *name) {
    /* NOLINTNEXTLINE(performance-no-int-to-ptr): it returns a HANDLE */
    thread->handle.word = (HANDLE)_beginthreadex(NULL, 0, run_thread, thread, 0, NULL);
    if (!thread->handle.word) return -EAGAIN;
    wchar_t wide_name[RC_PATH_BYTES];
    if (rc_win32_widen(name, wide_name)) (void)SetThreadDescription(thread->handle.word, wide_name);
    return 0;
}

void rc_thread_join(rc_thread *thread) {
    (void)WaitForSingleObject(thread->handle.word, INFINITE);
    (void)CloseHandle(thread->handle.word);
}

uintptr_t rc_this_thread(void) { return GetCurrentThreadId(); }
