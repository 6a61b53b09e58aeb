/* All that recoup asks of the operating system. linux/ and windows/ each implement it.
 *
 * Paths are bytes on Linux, and UTF-8 on Windows. A function that can fail returns minus an errno,
 * on Windows the nearest one, and otherwise a result that is not negative. */
#ifndef RC_OS_H
#define RC_OS_H

#include <stdatomic.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#ifndef _WIN32
#include <pthread.h>
#endif

enum { RC_PATH_BYTES = 4096 };

/* The text is valid until this thread's next call. */
const char *rc_os_describe(int error);

/* Whether the error says that a file may not grow. */
bool rc_os_is_full(int error);

/* --- The process ----------------------------------------------------------------------------- */

/* The process id, by which a forked child is detected. */
int rc_os_process(void);

/* As pthread_atfork. Windows has no fork, so there it does nothing. */
bool rc_os_around_fork(void (*before)(void), void (*in_parent)(void), void (*in_child)(void));

/* Copies a variable of the environment. False if that is missing, empty or too long. */
bool rc_os_variable(const char *name, char *value, size_t room_bytes);

/* The monotonic clock, and the CPU time of this thread. */
double rc_now_seconds(void);
double rc_thread_seconds(void);

/* --- Threads --------------------------------------------------------------------------------- */

/* A mutex, a condition and a once are ready when they are all zero, and need no freeing. */
#ifdef _WIN32
typedef struct rc_opaque_word {
    void *word;
} rc_mutex, rc_condition, rc_once, rc_thread_handle;
#else
typedef pthread_mutex_t rc_mutex;
typedef pthread_cond_t rc_condition;
typedef pthread_once_t rc_once;
typedef pthread_t rc_thread_handle;
#endif

void rc_mutex_lock(rc_mutex *mutex);
bool rc_mutex_try_lock(rc_mutex *mutex);
void rc_mutex_unlock(rc_mutex *mutex);

/* Either may return without a signal. The second returns false once the time is up. */
void rc_condition_wait(rc_condition *condition, rc_mutex *mutex);
bool rc_condition_wait_for(rc_condition *condition, rc_mutex *mutex, int milliseconds);
void rc_condition_signal(rc_condition *condition);

void rc_run_once(rc_once *once, void (*run)(void));

/* The caller sets `run` and `argument`, and must not move the struct until the thread is joined. */
typedef struct rc_thread {
    void (*run)(void *argument);
    void *argument;
    rc_thread_handle handle;
} rc_thread;

/* The thread takes no signals. `name`, of at most 15 characters, is what profilers show. */
int rc_thread_start(rc_thread *thread, const char *name);
void rc_thread_join(rc_thread *thread);

/* An id that is unique among running threads. */
uintptr_t rc_this_thread(void);

/* --- Files ----------------------------------------------------------------------------------- */

/* The struct must not move while the file is open. One thread may read while another writes. */
typedef struct rc_os_file {
    int handle; /* a descriptor, or a Windows HANDLE, which fits in 32 bits; -1 while closed */
#ifdef _WIN32
    int direct_handle; /* Windows chooses direct I/O when a handle is opened */
    atomic_bool is_direct;
#else
    struct rc_os_file *next_own;
#endif
} rc_os_file;

typedef struct rc_part {
    void *data;
    size_t bytes;
} rc_part;

/* ENOENT if it is missing, ENOTDIR if it is a file, EROFS if it is marked as read-only. */
int rc_os_check_folder(const char *folder);

/* Makes a file that vanishes with the process, however that ends. No child process holds it. */
int rc_os_create(rc_os_file *file, const char *folder);

/* Opens a second handle, for reading, to the file behind a C file descriptor. */
int rc_os_reopen(rc_os_file *file, int descriptor);

/* Also accepts a file that failed to open. */
void rc_os_close(rc_os_file *file);

/* The free space on the file system of `file`, which was created in `folder`. */
int64_t rc_os_available_bytes(const rc_os_file *file, const char *folder);

/* Direct I/O bypasses the page cache. Its addresses, sizes and offsets are whole pages. */
int rc_os_set_direct(rc_os_file *file, bool direct);

/* One attempt, as preadv and pwritev, on two `parts` that are adjacent in the file. Returns the
 * bytes moved. The second part may be empty. */
int64_t rc_os_read(const rc_os_file *file, const rc_part *parts, uint64_t offset);
int64_t rc_os_write(const rc_os_file *file, const rc_part *parts, uint64_t offset);

/* Waits until all that was written has left the page cache for the drive. */
int rc_os_flush(const rc_os_file *file);

/* Advises that the file should have nothing in the page cache, and should not be read ahead. */
void rc_os_drop_cache(const rc_os_file *file);

/* Takes room on the drive, so that a write there cannot find it full. */
int rc_os_reserve(const rc_os_file *file, uint64_t offset, size_t bytes);

/* Advises that these bytes are not needed. Linux frees their room. Windows keeps it. */
void rc_os_give_back(const rc_os_file *file, uint64_t offset, size_t bytes);

/* --- Mappings -------------------------------------------------------------------------------- */

size_t rc_os_page_bytes(void);

/* Whole pages of zeros outside the C library's heap, or NULL. */
void *rc_os_allocate(size_t bytes);
void rc_os_free(void *pages, size_t bytes);

/* Advises that pages from rc_os_allocate will be pinned. */
void rc_os_will_pin(void *pages, size_t bytes);

/* Maps whole pages of a file for reading and writing. Writes reach the file only if `is_shared`. */
int rc_os_map(const rc_os_file *file, uint64_t offset, size_t bytes, bool is_shared, char **pages);
void rc_os_unmap(char *pages, size_t bytes);

/* Puts a private mapping of `file` in the place of another, in one step or not at all. Windows
 * cannot, and always returns ENOTSUP. */
int rc_os_remap(const rc_os_file *file, uint64_t offset, size_t bytes, char *pages);

/* Makes mapped pages resident. On Linux, false where touching them would kill the process. */
bool rc_os_load_pages(char *pages, size_t bytes, bool for_writing);

/* Drops mapped pages from the process's RAM. None may be a written page of a private mapping. */
void rc_os_unload_pages(char *pages, size_t bytes);

typedef enum rc_page_state { RC_PAGE_ABSENT, RC_PAGE_READ, RC_PAGE_WRITTEN } rc_page_state;
typedef void rc_page_visitor(void *context, rc_page_state state, size_t at, size_t bytes);

/* Visits each run of pages in one state, `at` bytes into a private mapping of a file. Returns false
 * if it could not see all of them. `bytes` is a whole number of pages. */
bool rc_os_visit_pages(const char *pages, size_t bytes, rc_page_visitor *visit, void *context);

typedef struct rc_mapping {
    uintptr_t start, end;
    uint64_t offset;
    uint64_t inode;   /* detects a replaced file; 0 on Windows, where `path` is always current */
    const char *path; /* empty where the place in the file is not known */
} rc_mapping;

/* Visits the process's file mappings in order of address, except those that write to their file. */
void rc_os_visit_mappings(void (*visit)(void *context, const rc_mapping *mapping), void *context);

/* --- How much memory there is ---------------------------------------------------------------- */

size_t rc_os_total_ram_bytes(void);

/* What this process could still take, file cache included, within the limits of its cgroups on
 * Linux, and on Windows within the commit limit, as far as the paging file may raise that. */
size_t rc_os_free_ram_bytes(void);

size_t rc_os_resident_bytes(void);

/* What the C library's heap has handed out, or all memory where that is not known. */
int64_t rc_os_heap_bytes(void);

/* Returns the C heap's free memory to the system. On Windows, tensors are not on that heap. */
void rc_os_trim_heap(void);

/* Windows' budgets for this process's GPU memory. Beyond the budget `on_card`, Windows moves memory
 * to RAM. Beyond the budget `in_ram`, which includes pinned memory, any CUDA call may fail. */
typedef struct rc_video_memory {
    struct {
        uint64_t budget_bytes, used_bytes;
    } on_card, in_ram;
} rc_video_memory;

extern const bool rc_os_has_video_budgets;

/* `luid` has the eight bytes that identify the GPU. False if it has no budget. */
bool rc_os_video_memory(const char *luid, rc_video_memory *memory);

/* --- Shared libraries ------------------------------------------------------------------------ */

extern const char *const rc_os_cuda_driver;

/* The library is never unloaded. NULL on failure, with `*cause` valid until the next call. */
void *rc_os_load_library(const char *path, const char **cause);

/* Returns NULL unless the library is loaded already. A library that is found is never unloaded. */
void *rc_os_find_library(const char *path);

void *rc_os_find_symbol(void *library, const char *name);

/* Whether a loaded library, or one that it needs, exports the symbol. */
bool rc_os_library_reaches(const char *path, const char *symbol);

/* Rises whenever a library is loaded. */
uint64_t rc_os_count_loads(void);

void rc_os_visit_libraries(void (*visit)(void *context, const char *path), void *context);

#endif
