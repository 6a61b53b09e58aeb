#include "store/file.h"

#include <errno.h>
#include <stdio.h>

/* The most that one system call moves. It bounds the time that halting takes and, without direct
 * I/O, what a transfer holds in the page cache. */
enum { STEP_BYTES = 8 * 1024 * 1024 };

static recoup_status fail(const rc_file *file, const char *action, int error) {
    return rc_fail(RECOUP_IO, "cannot %s %s: %s", action, file->title,
                   error ? rc_os_describe(error) : "the file has been cut short");
}

static recoup_status fail_to_write(const rc_file *file, int error) {
    recoup_status status = fail(file, "write to", error ? error : EIO);
    return rc_os_is_full(error) ? RECOUP_FULL : status;
}

recoup_status rc_file_changed(const rc_file *file, const char *what, size_t bytes) {
    return rc_fail(RECOUP_IO,
                   "%s of %zu bytes came back changed from %s (its checksum differs); %sthe drive "
                   "may be failing",
                   what, bytes, file->title,
                   file->is_checkpoint ? "the file has been overwritten, or " : "");
}

/* --- Opening --------------------------------------------------------------------------------- */

static void fall_back_to_buffered(rc_file *file) {
    (void)rc_os_set_direct(&file->handle, false);
    rc_os_drop_cache(&file->handle);
    file->mode = RC_FILE_BUFFERED;
}

static recoup_status create(rc_file *file, const char *folder) {
    int error = -rc_os_check_folder(folder);
    if (error == ENOENT)
        return rc_fail(RECOUP_IO, "%s does not exist; create it first", file->title);
    if (error == ENOTDIR) return rc_fail(RECOUP_IO, "%s is not a directory", file->title);
    if (error == EROFS)
        return rc_fail(RECOUP_IO, "%s is read-only; choose a writable one", file->title);
    if (error) return fail(file, "use", error);
    error = -rc_os_create(&file->handle, folder);
    if (error) return fail(file, "create a file in", error);
    int64_t bytes = rc_os_available_bytes(&file->handle, folder);
    if (bytes < 0) return fail(file, "find the free space of", (int)-bytes);
    file->available_bytes = (size_t)bytes;
    if (rc_os_set_direct(&file->handle, true) < 0) fall_back_to_buffered(file);
    return rc_space_add(&file->space, (rc_extent){.bytes = SIZE_MAX});
}

static recoup_status reopen(rc_file *file, int descriptor) {
    file->mode = RC_FILE_CACHED;
    int error = -rc_os_reopen(&file->handle, descriptor);
    return error ? fail(file, "read from", error) : RECOUP_OK;
}

/* With a descriptor, `path` is a checkpoint, and otherwise a folder. */
static recoup_status new_file(const char *path, const int *descriptor, rc_file **file) {
    *file = NULL;
    rc_file *made = NULL;
    if (!RC_NEW(made, 1)) return rc_no_memory();
    made->references = 1;
    made->handle.handle = -1;
    made->is_checkpoint = descriptor != NULL;
    made->limit_bytes = SIZE_MAX;
    (void)snprintf(made->title, sizeof made->title, "the %s '%s'",
                   descriptor ? "checkpoint" : "offload folder", path);
    recoup_status status = descriptor ? reopen(made, *descriptor) : create(made, path);
    if (status == RECOUP_OK)
        *file = made;
    else
        recoup_weight_file_free(made);
    return status;
}

recoup_status recoup_weight_file_new(const char *folder, rc_file **file) {
    return new_file(folder, NULL, file);
}

recoup_status recoup_weight_file_open(int descriptor, const char *path, rc_file **file) {
    return new_file(path, &descriptor, file);
}

void recoup_weight_file_free(rc_file *file) {
    if (!file || atomic_fetch_sub(&file->references, 1) != 1) return;
    rc_os_close(&file->handle);
    rc_space_clear(&file->space);
    rc_free(file);
}

/* --- Room for homes -------------------------------------------------------------------------- */

recoup_status rc_file_take(rc_file *file, size_t bytes, bool is_writable, rc_extent *extent) {
    if (file->is_checkpoint) return rc_fail(RECOUP_INVALID, "%s is only to be read", file->title);
    rc_mutex_lock(&file->space_lock);
    recoup_status status = is_writable && file->space.taken_count && file->mode != RC_FILE_CACHED
                               ? rc_fail(RECOUP_INVALID, "writable homes need a file of their own")
                               : rc_space_take_whole(&file->space, bytes, extent);
    rc_mutex_unlock(&file->space_lock);
    if (status != RECOUP_OK || !is_writable) return status;
    file->mode = RC_FILE_CACHED;
    int error = -rc_os_set_direct(&file->handle, false);
    if (!error) error = -rc_os_reserve(&file->handle, extent->offset, bytes);
    if (!error) return RECOUP_OK;
    rc_file_give(file, *extent);
    return fail_to_write(file, error);
}

/* A forked child has closed the file, so this cannot free disk space that its parent still uses. */
void rc_file_give(rc_file *file, rc_extent extent) {
    rc_os_give_back(&file->handle, extent.offset, extent.bytes);
    rc_mutex_lock(&file->space_lock);
    rc_space_give_whole(&file->space, extent);
    rc_mutex_unlock(&file->space_lock);
}

/* --- Transfers ------------------------------------------------------------------------------- */

/* `left` is the two parts of memory that are still to be moved. */
static void advance(rc_part *left, size_t bytes) {
    for (int i = 0; i < 2; i++) {
        size_t done_bytes = RC_MIN(bytes, left[i].bytes);
        if (done_bytes) left[i].data = (char *)left[i].data + done_bytes;
        left[i].bytes -= done_bytes;
        bytes -= done_bytes;
    }
    if (left[0].bytes) return;
    left[0] = left[1];
    left[1] = (rc_part){0};
}

/* Both return the number of bytes moved, or minus the errno. */
static int64_t move_once(const rc_file *file, rc_direction direction, const rc_part *left,
                         rc_extent extent) {
    size_t bytes = RC_MIN(extent.bytes, (size_t)STEP_BYTES);
    size_t first_bytes = RC_MIN(bytes, left[0].bytes);
    rc_part parts[] = {{left[0].data, first_bytes}, {left[1].data, bytes - first_bytes}};
    if (direction == RC_IN) return rc_os_read(&file->handle, parts, extent.offset);
    return rc_os_write(&file->handle, parts, extent.offset);
}

static int64_t move_once_buffered(const rc_file *file, rc_direction direction, const rc_part *left,
                                  rc_extent extent) {
    int64_t moved = move_once(file, direction, left, extent);
    if (moved <= 0) return moved;
    /* Only clean pages can be dropped, and a delayed write error shows only here. */
    int flushed = direction == RC_OUT ? rc_os_flush(&file->handle) : 0;
    rc_os_drop_cache(&file->handle);
    return flushed < 0 ? flushed : moved;
}

static recoup_status fail_transfer(rc_file *file, rc_direction direction, uint64_t offset,
                                   int error) {
    if (direction == RC_IN) return fail(file, "read from", error);
    if (rc_os_is_full(error) && offset < file->limit_bytes)
        file->limit_bytes = rc_round_down(offset, RC_PAGE_BYTES);
    return fail_to_write(file, error);
}

static recoup_status move_extent(rc_file *file, rc_direction direction, rc_part *left,
                                 rc_extent extent) {
    while (extent.bytes) {
        if (file->is_halted) return rc_fail(RECOUP_HOST, "the transfer was interrupted");
        rc_file_mode mode = file->mode;
        bool direct = mode == RC_FILE_DIRECT;
        int64_t moved = mode == RC_FILE_BUFFERED ? move_once_buffered(file, direction, left, extent)
                                                 : move_once(file, direction, left, extent);
        if (moved == -EINTR) continue;
        /* Some file systems accept direct I/O and then refuse the alignment, or the memory. */
        if (direct && (moved == -EINVAL || moved == -EFAULT)) {
            fall_back_to_buffered(file);
            continue;
        }
        if (moved <= 0) return fail_transfer(file, direction, extent.offset, (int)-moved);

        size_t done_bytes = (size_t)moved;
        /* Direct I/O can resume only from the start of a page. */
        if (direct && done_bytes > RC_PAGE_BYTES)
            done_bytes = rc_round_down(done_bytes, RC_PAGE_BYTES);
        advance(left, done_bytes);
        extent.offset += done_bytes;
        extent.bytes -= done_bytes;
    }
    return RECOUP_OK;
}

recoup_status rc_file_move(rc_file *file, rc_direction direction, const rc_extents *extents,
                           size_t skip_bytes, rc_part first, rc_part second) {
    rc_part left[] = {first, second};
    size_t bytes = first.bytes + second.bytes;
    advance(left, 0);
    for (size_t i = 0; i < extents->count && bytes; i++) {
        rc_extent extent = extents->at[i];
        size_t skipped_bytes = RC_MIN(skip_bytes, extent.bytes);
        skip_bytes -= skipped_bytes;
        extent.offset += skipped_bytes;
        extent.bytes = RC_MIN(extent.bytes - skipped_bytes, bytes);
        RC_TRY(move_extent(file, direction, left, extent));
        bytes -= extent.bytes;
    }
    return RECOUP_OK;
}

recoup_status rc_file_move_piece(rc_file *file, rc_direction direction, const rc_extents *extents,
                                 rc_piece piece, char *pages) {
    bool is_exact = file->mode == RC_FILE_CACHED;
    size_t from = is_exact ? piece.skip_bytes : 0;
    size_t to = rc_round_up(piece.skip_bytes + piece.bytes, is_exact ? 1 : RC_PAGE_BYTES);
    return rc_file_move(file, direction, extents, piece.at + from,
                        (rc_part){pages + from, to - from}, (rc_part){0});
}
