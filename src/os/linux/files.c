#include "os/os.h"

#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <sys/statvfs.h>
#include <sys/uio.h>
#include <unistd.h>

static int64_t or_errno(int64_t result) { return result < 0 ? -errno : result; }

/* --- Fork ------------------------------------------------------------------------------------ */

/* A forked child closes its copies of these descriptors at once. Otherwise a data loader's worker
 * would keep the disk space of a tier that was freed, or of a parent that was killed. */
static rc_mutex own_files_lock;
static rc_os_file *own_files;

static void lock_own_files(void) { rc_mutex_lock(&own_files_lock); }
static void unlock_own_files(void) { rc_mutex_unlock(&own_files_lock); }

static void close_in_child(void) {
    for (rc_os_file *file = own_files; file; file = file->next_own) {
        (void)close(file->handle);
        file->handle = -1;
    }
    own_files = NULL;
    unlock_own_files();
}

static void watch_forks(void) {
    (void)rc_os_around_fork(lock_own_files, unlock_own_files, close_in_child);
}

/* --- Opening --------------------------------------------------------------------------------- */

int rc_os_check_folder(const char *folder) {
    struct stat about;
    if (stat(folder, &about) != 0) return -errno;
    if (!S_ISDIR(about.st_mode)) return -ENOTDIR;
    /* Root could write to a folder with no write bits, but its owner clearly does not want that. */
    return (about.st_mode & (S_IWUSR | S_IWGRP | S_IWOTH)) ? 0 : -EROFS;
}

/* For file systems without O_TMPFILE. */
static int open_and_unlink(const char *folder) {
    char path[RC_PATH_BYTES];
    if (snprintf(path, sizeof path, "%s/.recoup-XXXXXX", folder) >= (int)sizeof path)
        return -ENAMETOOLONG;
    int descriptor = mkostemp(path, O_CLOEXEC);
    if (descriptor < 0) return -errno;
    if (unlink(path) == 0) return descriptor;
    int error = errno;
    (void)close(descriptor);
    return -error;
}

int rc_os_create(rc_os_file *file, const char *folder) {
    static rc_once watching;
    rc_run_once(&watching, watch_forks);

    lock_own_files();
    /* With O_EXCL the file can never be given a name. */
    int descriptor = open(folder, O_TMPFILE | O_EXCL | O_RDWR | O_CLOEXEC, S_IRUSR | S_IWUSR);
    if (descriptor < 0) descriptor = open_and_unlink(folder);
    *file = (rc_os_file){descriptor < 0 ? -1 : descriptor, own_files};
    if (descriptor >= 0) own_files = file;
    unlock_own_files();
    return descriptor < 0 ? descriptor : 0;
}

int rc_os_reopen(rc_os_file *file, int descriptor) {
    *file = (rc_os_file){.handle = fcntl(descriptor, F_DUPFD_CLOEXEC, 0)};
    return file->handle < 0 ? -errno : 0;
}

void rc_os_close(rc_os_file *file) {
    if (file->handle < 0) return;
    lock_own_files();
    rc_os_file **link = &own_files;
    while (*link && *link != file) link = &(*link)->next_own;
    if (*link) *link = file->next_own;
    (void)close(file->handle);
    file->handle = -1;
    unlock_own_files();
}

/* --- Using ----------------------------------------------------------------------------------- */

int64_t rc_os_available_bytes(const rc_os_file *file, const char *folder) {
    (void)folder;
    struct statvfs about;
    if (fstatvfs(file->handle, &about) != 0) return -errno;
    return (int64_t)(about.f_bavail * about.f_frsize);
}

int rc_os_set_direct(rc_os_file *file, bool direct) {
    return (int)or_errno(fcntl(file->handle, F_SETFL, direct ? O_DIRECT : 0));
}

int64_t rc_os_read(const rc_os_file *file, const rc_part *parts, uint64_t offset) {
    struct iovec pair[] = {{parts[0].data, parts[0].bytes}, {parts[1].data, parts[1].bytes}};
    return or_errno(preadv(file->handle, pair, 2, (off_t)offset));
}

int64_t rc_os_write(const rc_os_file *file, const rc_part *parts, uint64_t offset) {
    struct iovec pair[] = {{parts[0].data, parts[0].bytes}, {parts[1].data, parts[1].bytes}};
    return or_errno(pwritev(file->handle, pair, 2, (off_t)offset));
}

int rc_os_flush(const rc_os_file *file) { return (int)or_errno(fdatasync(file->handle)); }

/* Drops the whole file, since a large folio that straddles the end of a range would stay cached. */
void rc_os_drop_cache(const rc_os_file *file) {
    (void)posix_fadvise(file->handle, 0, 0, POSIX_FADV_RANDOM);
    (void)posix_fadvise(file->handle, 0, 0, POSIX_FADV_DONTNEED);
}

int rc_os_reserve(const rc_os_file *file, uint64_t offset, size_t bytes) {
    return -posix_fallocate(file->handle, (off_t)offset, (off_t)bytes);
}

void rc_os_give_back(const rc_os_file *file, uint64_t offset, size_t bytes) {
    (void)fallocate(file->handle, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, (off_t)offset,
                    (off_t)bytes);
}
