/* Handles are overlapped, since Windows would otherwise let a file do one transfer at a time. */
#include "os/windows/win32.h"

#include <io.h>
#include <stdio.h>

enum { MOST_CALL_BYTES = 1 << 30, MOST_NAMES = 100 };

/* A file's second handle must allow all that its first may do. */
#define SHARE_ALL (FILE_SHARE_READ | FILE_SHARE_WRITE | FILE_SHARE_DELETE)

static HANDLE cached(const rc_os_file *file) { return LongToHandle(file->handle); }

static HANDLE for_transfers(const rc_os_file *file) {
    return atomic_load(&file->is_direct) ? LongToHandle(file->direct_handle) : cached(file);
}

/* --- Opening --------------------------------------------------------------------------------- */

/* A folder's read-only attribute means nothing on Windows. */
int rc_os_check_folder(const char *folder) {
    wchar_t wide[RC_PATH_BYTES];
    DWORD about = rc_win32_widen(folder, wide) ? GetFileAttributesW(wide) : INVALID_FILE_ATTRIBUTES;
    if (about == INVALID_FILE_ATTRIBUTES) return rc_win32_error();
    return (about & FILE_ATTRIBUTE_DIRECTORY) ? 0 : -ENOTDIR;
}

static int take(rc_os_file *file, HANDLE handle) {
    *file = (rc_os_file){.handle = HandleToLong(handle), .direct_handle = -1};
    return handle == INVALID_HANDLE_VALUE ? rc_win32_error() : 0;
}

/* A file that a power cut has left behind may have the same name, so others are tried. */
int rc_os_create(rc_os_file *file, const char *folder) {
    static atomic_uint count;
    DWORD flags = FILE_ATTRIBUTE_HIDDEN | FILE_ATTRIBUTE_NOT_CONTENT_INDEXED |
                  FILE_FLAG_DELETE_ON_CLOSE | FILE_FLAG_OVERLAPPED;
    *file = (rc_os_file){.handle = -1, .direct_handle = -1};
    int result = -EEXIST;
    for (int attempt = 0; attempt < MOST_NAMES && result == -EEXIST; attempt++) {
        char path[RC_PATH_BYTES];
        wchar_t wide[RC_PATH_BYTES];
        if (snprintf(path, sizeof path, "%s\\recoup-%d-%u.tmp", folder, rc_os_process(),
                     atomic_fetch_add(&count, 1)) >= (int)sizeof path)
            return -ENAMETOOLONG;
        if (!rc_win32_widen(path, wide)) return rc_win32_error();
        result = take(file, CreateFileW(wide, GENERIC_READ | GENERIC_WRITE, SHARE_ALL, NULL,
                                        CREATE_NEW, flags, NULL));
    }
    return result;
}

int rc_os_reopen(rc_os_file *file, int descriptor) {
    /* NOLINTNEXTLINE(performance-no-int-to-ptr): it returns a HANDLE */
    HANDLE handle = (HANDLE)_get_osfhandle(descriptor);
    return take(file, ReOpenFile(handle, GENERIC_READ, SHARE_ALL, FILE_FLAG_OVERLAPPED));
}

void rc_os_close(rc_os_file *file) {
    if (file->handle < 0) return;
    if (file->direct_handle >= 0) (void)CloseHandle(LongToHandle(file->direct_handle));
    (void)CloseHandle(cached(file));
    file->handle = -1;
}

/* --- Using ----------------------------------------------------------------------------------- */

/* By name, since on RAM disks and some network drives a handle's volume cannot be found. */
int64_t rc_os_available_bytes(const rc_os_file *file, const char *folder) {
    (void)file;
    char with_slash[RC_PATH_BYTES];
    wchar_t path[RC_PATH_BYTES];
    (void)snprintf(with_slash, sizeof with_slash, "%s\\", folder);
    if (!rc_win32_widen(with_slash, path)) return rc_win32_error();
    ULARGE_INTEGER bytes;
    if (!GetDiskFreeSpaceExW(path, &bytes, NULL, NULL)) return rc_win32_error();
    return (int64_t)bytes.QuadPart;
}

/* Once opened, the direct handle stays open, since another thread may be using it. */
int rc_os_set_direct(rc_os_file *file, bool direct) {
    if (direct && file->direct_handle < 0) {
        HANDLE handle = ReOpenFile(cached(file), GENERIC_READ | GENERIC_WRITE, SHARE_ALL,
                                   FILE_FLAG_NO_BUFFERING | FILE_FLAG_OVERLAPPED);
        if (handle == INVALID_HANDLE_VALUE) return rc_win32_error();
        file->direct_handle = HandleToLong(handle);
    }
    atomic_store(&file->is_direct, direct);
    return 0;
}

static int64_t move_part(HANDLE handle, bool writes, rc_part part, uint64_t offset) {
    OVERLAPPED place = {.Offset = (DWORD)offset,
                        .OffsetHigh = (DWORD)(offset >> 32U),
                        .hEvent = CreateEventW(NULL, TRUE, FALSE, NULL)};
    if (!place.hEvent) return rc_win32_error();
    DWORD bytes = part.bytes < MOST_CALL_BYTES ? (DWORD)part.bytes : MOST_CALL_BYTES;
    BOOL is_done = writes ? WriteFile(handle, part.data, bytes, NULL, &place)
                          : ReadFile(handle, part.data, bytes, NULL, &place);
    if (is_done || GetLastError() == ERROR_IO_PENDING)
        is_done = GetOverlappedResult(handle, &place, &bytes, TRUE);
    int64_t result = bytes;
    if (!is_done) result = GetLastError() == ERROR_HANDLE_EOF ? 0 : rc_win32_error();
    (void)CloseHandle(place.hEvent);
    return result;
}

/* If only the second part fails, the caller meets that error again when it resumes. */
static int64_t move_pair(const rc_os_file *file, bool writes, const rc_part *parts,
                         uint64_t offset) {
    HANDLE handle = for_transfers(file);
    int64_t first = move_part(handle, writes, parts[0], offset);
    if (first != (int64_t)parts[0].bytes || !parts[1].bytes) return first;
    int64_t second = move_part(handle, writes, parts[1], offset + parts[0].bytes);
    return second < 0 ? first : first + second;
}

int64_t rc_os_read(const rc_os_file *file, const rc_part *parts, uint64_t offset) {
    return move_pair(file, false, parts, offset);
}

int64_t rc_os_write(const rc_os_file *file, const rc_part *parts, uint64_t offset) {
    return move_pair(file, true, parts, offset);
}

int rc_os_flush(const rc_os_file *file) {
    return FlushFileBuffers(cached(file)) ? 0 : rc_win32_error();
}

/* Flushed pages go to the standby list, which counts as free. */
void rc_os_drop_cache(const rc_os_file *file) { (void)file; }

/* Extends the file by creating a writable mapping: the documented way while it has mapped views. */
int rc_os_reserve(const rc_os_file *file, uint64_t offset, size_t bytes) {
    uint64_t end = offset + bytes;
    HANDLE section = CreateFileMappingW(cached(file), NULL, PAGE_READWRITE, (DWORD)(end >> 32U),
                                        (DWORD)end, NULL);
    if (!section) return rc_win32_error();
    (void)CloseHandle(section);
    return 0;
}

/* Does nothing: only a sparse file can have holes, and a sparse file cannot reserve room. */
void rc_os_give_back(const rc_os_file *file, uint64_t offset, size_t bytes) {
    (void)file;
    (void)offset;
    (void)bytes;
}
