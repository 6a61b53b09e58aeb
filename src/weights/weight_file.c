/* A checkpoint is read through the page cache, which other ranks and later runs share, and which
 * the kernel takes back when memory is short. recoup's own files bypass it, as the disk tier does,
 * unless their homes are writable. */
#include "weights/weight_file.h"

#include "base/error.h"
#include "store/system.h"
#include "weights/pages.h"

#include <errno.h>
#include <fcntl.h>
#include <string.h>
#include <unistd.h>

static recoup_weight_file *new_file(void) {
    recoup_weight_file *file = NULL;
    if (!RC_NEW(file, 1)) return NULL;
    atomic_init(&file->references, 1);
    file->descriptor = -1;
    return file;
}

static recoup_status fail_to_read(const char *path, int error) {
    char text[128];
    return rc_fail(RECOUP_IO, "cannot read weights from '%s': %s", path,
                   error ? strerror_r(error, text, sizeof text) : "the file has been cut short");
}

recoup_status recoup_weight_file_open(int descriptor, const char *path, recoup_weight_file **file) {
    *file = NULL;
    recoup_weight_file *made = new_file();
    if (!made) return rc_no_memory();
    made->path = rc_duplicate(path, strlen(path) + 1, 1);
    made->descriptor = fcntl(descriptor, F_DUPFD_CLOEXEC, 0);
    if (made->path && made->descriptor >= 0) {
        *file = made;
        return RECOUP_OK;
    }
    recoup_status status = made->path ? fail_to_read(path, errno) : rc_no_memory();
    recoup_weight_file_free(made);
    return status;
}

recoup_status recoup_weight_file_new(const char *folder, recoup_weight_file **file) {
    *file = NULL;
    recoup_weight_file *made = new_file();
    if (!made) return rc_no_memory();
    recoup_status status = rc_file_new(folder, &made->own);
    if (status != RECOUP_OK) {
        recoup_weight_file_free(made);
        return status;
    }
    made->descriptor = rc_file_descriptor(made->own);
    *file = made;
    return RECOUP_OK;
}

recoup_weight_file *rc_weight_file_retain(recoup_weight_file *file) {
    atomic_fetch_add(&file->references, 1);
    return file;
}

void recoup_weight_file_free(recoup_weight_file *file) {
    if (!file || atomic_fetch_sub(&file->references, 1) != 1) return;
    if (!file->own && file->descriptor >= 0) (void)close(file->descriptor);
    rc_file_free(file->own);
    rc_free(file->path);
    rc_free(file);
}

static recoup_status move_pages(rc_file *file, rc_direction direction, uint64_t offset, char *pages,
                                size_t bytes) {
    rc_extent extent = {offset, bytes};
    return rc_file_move(file, direction, &(rc_extents){&extent, 1}, 0, pages, bytes);
}

recoup_status rc_weight_file_read(recoup_weight_file *file, uint64_t offset, char *pages,
                                  size_t skip_bytes, size_t bytes) {
    size_t end = skip_bytes + bytes;
    if (file->own && !file->is_cached)
        return move_pages(file->own, RC_IN, offset, pages, rc_round_up(end, rc_page_bytes()));
    for (size_t at = skip_bytes; at < end;) {
        int64_t moved = rc_system_read(file->descriptor, pages + at, end - at, offset + at);
        if (moved == -EINTR) continue;
        if (moved <= 0)
            return fail_to_read(file->own ? rc_file_folder(file->own) : file->path, (int)-moved);
        at += (size_t)moved;
    }
    return RECOUP_OK;
}

recoup_status rc_weight_file_append(recoup_weight_file *file, char *pages, size_t bytes) {
    if (!file->own) return rc_fail(RECOUP_INVALID, "'%s' is only to be read", file->path);
    RC_TRY(move_pages(file->own, RC_OUT, file->end_bytes, pages, bytes));
    file->end_bytes += bytes;
    return RECOUP_OK;
}

static recoup_status fail_to_write(const recoup_weight_file *file, int error) {
    char text[128];
    bool is_full = error == ENOSPC || error == EDQUOT || error == EFBIG;
    return rc_fail(is_full ? RECOUP_FULL : RECOUP_IO, "cannot write to the offload folder '%s': %s",
                   rc_file_folder(file->own), strerror_r(error, text, sizeof text));
}

recoup_status rc_weight_file_reserve(recoup_weight_file *file, size_t bytes) {
    if (!file->own || (file->end_bytes && !file->is_cached))
        return rc_fail(RECOUP_INVALID, "writable homes need a file of their own");
    int error = -rc_system_set_direct(file->descriptor, false);
    file->is_cached = true;
    if (!error) error = posix_fallocate(file->descriptor, (off_t)file->end_bytes, (off_t)bytes);
    if (error) return fail_to_write(file, error);
    file->end_bytes += bytes;
    return RECOUP_OK;
}

recoup_status rc_weight_file_write(recoup_weight_file *file, uint64_t offset, const char *data,
                                   size_t bytes) {
    for (size_t at = 0; at < bytes;) {
        struct iovec parts[] = {{(char *)data + at, bytes - at}, {0}};
        int64_t moved = rc_system_write_pair(rc_file_descriptor(file->own), parts, offset + at);
        if (moved == -EINTR) continue;
        if (moved <= 0) return fail_to_write(file, moved ? (int)-moved : EIO);
        at += (size_t)moved;
    }
    return RECOUP_OK;
}

/* A forked child has no descriptor, and so cannot take the room from its parent. */
void rc_weight_file_give_back(recoup_weight_file *file, uint64_t offset, size_t bytes) {
    (void)fallocate(rc_file_descriptor(file->own), FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE,
                    (off_t)offset, (off_t)bytes);
}

recoup_status rc_weight_file_changed(const recoup_weight_file *file, size_t bytes) {
    if (file->own)
        return rc_fail(RECOUP_IO,
                       "a weight of %zu bytes came back changed from the folder '%s' (its checksum "
                       "differs); the drive may be failing",
                       bytes, rc_file_folder(file->own));
    return rc_fail(RECOUP_IO,
                   "a weight of %zu bytes in '%s' is not what it was (its checksum differs); the "
                   "file has been overwritten, or the drive is failing",
                   bytes, file->path);
}
