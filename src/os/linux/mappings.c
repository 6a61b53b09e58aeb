#include "os/os.h"

#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

/* The kernel's Documentation/admin-guide/mm/pagemap.rst. These bits need no privilege. */
#define PRESENT (UINT64_C(1) << 63U)
#define SWAPPED (UINT64_C(1) << 62U)
#define OF_A_FILE (UINT64_C(1) << 61U)

/* Linux 5.14 has these, and older headers lack their names. */
enum { POPULATE_READ = 22, POPULATE_WRITE = 23 };

enum { BATCH_PAGES = 1024 };

size_t rc_os_page_bytes(void) { return (size_t)sysconf(_SC_PAGESIZE); }

void *rc_os_allocate(size_t bytes) {
    void *pages = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    return pages == MAP_FAILED ? NULL : pages;
}

void rc_os_free(void *pages, size_t bytes) { (void)munmap(pages, bytes); }

void rc_os_will_pin(void *pages, size_t bytes) {
    /* A data loader's forked worker would get a copy of every pinned page. */
    (void)madvise(pages, bytes, MADV_DONTFORK);
    (void)madvise(pages, bytes, MADV_HUGEPAGE);
}

int rc_os_map(const rc_os_file *file, uint64_t offset, size_t bytes, bool is_shared, char **pages) {
    /* MAP_NORESERVE lets a model that is larger than RAM be mapped. */
    int flags = is_shared ? MAP_SHARED : MAP_PRIVATE | MAP_NORESERVE;
    *pages = mmap(NULL, bytes, PROT_READ | PROT_WRITE, flags, file->handle, (off_t)offset);
    return *pages == MAP_FAILED ? -errno : 0;
}

void rc_os_unmap(char *pages, size_t bytes) { (void)munmap(pages, bytes); }

int rc_os_remap(const rc_os_file *file, uint64_t offset, size_t bytes, char *pages) {
    char *fresh = NULL;
    int result = rc_os_map(file, offset, bytes, false, &fresh);
    if (result < 0 || mremap(fresh, bytes, bytes, MREMAP_MAYMOVE | MREMAP_FIXED, pages) == pages)
        return result;
    result = -errno;
    rc_os_unmap(fresh, bytes);
    return result;
}

/* Only EFAULT is a failure. After any other error, each page is loaded when it is first touched. */
bool rc_os_load_pages(char *pages, size_t bytes, bool for_writing) {
    return madvise(pages, bytes, for_writing ? POPULATE_WRITE : POPULATE_READ) == 0 ||
           errno != EFAULT;
}

void rc_os_unload_pages(char *pages, size_t bytes) { (void)madvise(pages, bytes, MADV_DONTNEED); }

static rc_page_state state_of(uint64_t entry) {
    if (!(entry & (PRESENT | SWAPPED))) return RC_PAGE_ABSENT;
    return (entry & OF_A_FILE) ? RC_PAGE_READ : RC_PAGE_WRITTEN;
}

bool rc_os_visit_pages(const char *pages, size_t bytes, rc_page_visitor *visit, void *context) {
    int descriptor = open("/proc/self/pagemap", O_RDONLY | O_CLOEXEC);
    if (descriptor < 0) return false;
    size_t page_bytes = rc_os_page_bytes();
    size_t total = bytes / page_bytes;
    size_t done = 0;
    uint64_t entries[BATCH_PAGES];
    while (done < total) {
        size_t count = total - done < BATCH_PAGES ? total - done : BATCH_PAGES;
        off_t offset = (off_t)((((uintptr_t)pages / page_bytes) + done) * sizeof *entries);
        if (pread(descriptor, entries, count * sizeof *entries, offset) !=
            (ssize_t)(count * sizeof *entries))
            break;
        for (size_t from = 0, to = 0; from < count; from = to) {
            rc_page_state state = state_of(entries[from]);
            while (to < count && state_of(entries[to]) == state) to++;
            visit(context, state, (done + from) * page_bytes, (to - from) * page_bytes);
        }
        done += count;
    }
    (void)close(descriptor);
    return done == total;
}

/* A line reads "start-end rwxp offset device inode path", and only the path may have a slash. */
static bool parse_mapping(char *line, rc_mapping *mapping) {
    char *newline = strchr(line, '\n');
    if (newline) *newline = '\0';
    mapping->path = strchr(line, '/');
    if (!mapping->path || mapping->path[-1] != ' ') return false;
    mapping->start = strtoull(line, &line, 16);
    mapping->end = strtoull(line + 1, &line, 16);
    const char *access = line + 1;
    mapping->offset = strtoull(access + strlen("rwxp"), &line, 16);
    line += 1 + strcspn(line + 1, " ");
    mapping->inode = strtoull(line, NULL, 10);
    return access[1] != 'w' || access[3] != 's';
}

void rc_os_visit_mappings(void (*visit)(void *context, const rc_mapping *mapping), void *context) {
    FILE *file = fopen("/proc/self/maps", "re");
    if (!file) return;
    char *line = NULL;
    size_t room_bytes = 0;
    rc_mapping mapping;
    while (getline(&line, &room_bytes, file) > 0)
        if (parse_mapping(line, &mapping)) visit(context, &mapping);
    free(line);
    (void)fclose(file);
}
