/* A view of a file begins at a multiple of 64 KiB, in the file and in memory. So a mapping is the
 * end of a view, and the view's start is found by rounding down. */
#include "os/windows/win32.h"

#include <stdio.h>
#include <wchar.h>

enum { PAGE_BYTES = 4096, VIEW_ALIGNMENT_BYTES = 65536, BATCH_PAGES = 1024 };

size_t rc_os_page_bytes(void) { return PAGE_BYTES; }

void *rc_os_allocate(size_t bytes) {
    return VirtualAlloc(NULL, bytes, MEM_RESERVE | MEM_COMMIT, PAGE_READWRITE);
}

void rc_os_free(void *pages, size_t bytes) {
    (void)bytes;
    (void)VirtualFree(pages, 0, MEM_RELEASE);
}

void rc_os_will_pin(void *pages, size_t bytes) {
    (void)pages;
    (void)bytes;
}

int rc_os_map(const rc_os_file *file, uint64_t offset, size_t bytes, bool is_shared, char **pages) {
    HANDLE handle = LongToHandle(file->handle);
    LARGE_INTEGER size;
    if (!GetFileSizeEx(handle, &size)) return rc_win32_error();
    uint64_t start = offset - (offset % VIEW_ALIGNMENT_BYTES);
    /* A view may not pass the end of its file, but the rest of its last page is there anyway. */
    uint64_t end = offset + bytes;
    if (end >= (uint64_t)size.QuadPart + PAGE_BYTES) return -EINVAL;
    if (end > (uint64_t)size.QuadPart) end = (uint64_t)size.QuadPart;

    HANDLE section =
        CreateFileMappingW(handle, NULL, is_shared ? PAGE_READWRITE : PAGE_WRITECOPY, 0, 0, NULL);
    if (!section) return rc_win32_error();
    char *view = MapViewOfFile(section, is_shared ? FILE_MAP_WRITE : FILE_MAP_COPY,
                               (DWORD)(start >> 32U), (DWORD)start, end - start);
    int result = view ? 0 : rc_win32_error();
    (void)CloseHandle(section);
    if (view) *pages = view + (offset - start);
    return result;
}

void rc_os_unmap(char *pages, size_t bytes) {
    (void)bytes;
    (void)UnmapViewOfFile(pages - ((uintptr_t)pages % VIEW_ALIGNMENT_BYTES));
}

/* NOLINTNEXTLINE(readability-non-const-parameter): as os.h declares it */
int rc_os_remap(const rc_os_file *file, uint64_t offset, size_t bytes, char *pages) {
    (void)file;
    (void)offset;
    (void)bytes;
    (void)pages;
    return -ENOTSUP;
}

/* NOLINTNEXTLINE(readability-non-const-parameter): as os.h declares it */
bool rc_os_load_pages(char *pages, size_t bytes, bool for_writing) {
    (void)for_writing;
    (void)PrefetchVirtualMemory(GetCurrentProcess(), 1, &(WIN32_MEMORY_RANGE_ENTRY){pages, bytes},
                                0);
    return true;
}

/* Unlocking pages that are not locked fails, but is documented to take them out of the working set.
 */
void rc_os_unload_pages(char *pages, size_t bytes) { (void)VirtualUnlock(pages, bytes); }

/* --- Which pages have been written to -------------------------------------------------------- */

/* A resident page that has been copied is no longer shared. */
static rc_page_state state_of(PSAPI_WORKING_SET_EX_BLOCK page) {
    if (!page.Valid) return RC_PAGE_ABSENT;
    return page.Shared ? RC_PAGE_READ : RC_PAGE_WRITTEN;
}

static bool visit_batch(const char *pages, size_t at, size_t count, rc_page_visitor *visit,
                        void *context) {
    PSAPI_WORKING_SET_EX_INFORMATION entries[BATCH_PAGES];
    for (size_t i = 0; i < count; i++)
        entries[i].VirtualAddress = (void *)(pages + at + (i * PAGE_BYTES));
    if (!QueryWorkingSetEx(GetCurrentProcess(), entries, (DWORD)(count * sizeof *entries)))
        return false;
    for (size_t from = 0, to = 0; from < count; from = to) {
        rc_page_state state = state_of(entries[from].VirtualAttributes);
        while (to < count && state_of(entries[to].VirtualAttributes) == state) to++;
        visit(context, state, at + (from * PAGE_BYTES), (to - from) * PAGE_BYTES);
    }
    return true;
}

/* Copy-on-write also changes a page's protection, which shows even when it is paged out. */
bool rc_os_visit_pages(const char *pages, size_t bytes, rc_page_visitor *visit, void *context) {
    for (size_t at = 0; at < bytes;) {
        MEMORY_BASIC_INFORMATION region;
        if (!VirtualQuery(pages + at, &region, sizeof region)) return false;
        size_t end = region.RegionSize < bytes - at ? at + region.RegionSize : bytes;
        if (region.AllocationProtect == PAGE_WRITECOPY && region.Protect == PAGE_READWRITE) {
            visit(context, RC_PAGE_WRITTEN, at, end - at);
            at = end;
        }
        for (size_t count = 0; at < end; at += count * PAGE_BYTES) {
            count = (end - at) / PAGE_BYTES < BATCH_PAGES ? (end - at) / PAGE_BYTES : BATCH_PAGES;
            if (!visit_batch(pages, at, count, visit, context)) return false;
        }
    }
    return true;
}

/* --- Which files are mapped ------------------------------------------------------------------ */

/* The name is the kernel's: \Device\HarddiskVolume3\model.bin, or under Wine \??\C:\model.bin. */
static bool find_path(const void *view, wchar_t *path) {
    wchar_t name[RC_PATH_BYTES];
    if (!GetMappedFileNameW(GetCurrentProcess(), (void *)view, name, RC_PATH_BYTES)) return false;
    bool has_drive = wcsncmp(name, L"\\??\\", 4) == 0;
    return swprintf(path, RC_PATH_BYTES, L"\\\\?\\%ls%ls", has_drive ? L"" : L"GLOBALROOT",
                    has_drive ? name + 4 : name) > 0;
}

/* Windows does not report a view's offset, so that is known only if the view covers the file. */
static bool is_whole_file(const wchar_t *path, size_t view_bytes) {
    WIN32_FILE_ATTRIBUTE_DATA about;
    if (!GetFileAttributesExW(path, GetFileExInfoStandard, &about)) return false;
    uint64_t file_bytes = ((uint64_t)about.nFileSizeHigh << 32U) | about.nFileSizeLow;
    return file_bytes <= view_bytes;
}

/* A view whose pages have been written to consists of many regions. */
static const char *end_of_allocation(MEMORY_BASIC_INFORMATION region) {
    const void *base = region.AllocationBase;
    const char *end = (char *)region.BaseAddress + region.RegionSize;
    while (base && VirtualQuery(end, &region, sizeof region) && region.AllocationBase == base)
        end += region.RegionSize;
    return end;
}

void rc_os_visit_mappings(void (*visit)(void *context, const rc_mapping *mapping), void *context) {
    MEMORY_BASIC_INFORMATION region;
    for (const char *end = NULL; VirtualQuery(end, &region, sizeof region);) {
        const char *start = region.BaseAddress;
        end = end_of_allocation(region);
        DWORD access = region.AllocationProtect;
        wchar_t wide[RC_PATH_BYTES];
        if (region.Type != MEM_MAPPED || (access != PAGE_WRITECOPY && access != PAGE_READONLY) ||
            !find_path(start, wide))
            continue;
        char path[RC_PATH_BYTES];
        bool is_known =
            is_whole_file(wide, (size_t)(end - start)) && rc_win32_narrow(wide, path, sizeof path);
        visit(context, &(rc_mapping){(uintptr_t)start, (uintptr_t)end, 0, 0, is_known ? path : ""});
    }
}
