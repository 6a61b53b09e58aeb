/* A file that values or homes lie in: one of recoup's own, which vanishes with the process, or the
 * user's checkpoint. One thread may read it while another writes. */
#ifndef RC_FILE_H
#define RC_FILE_H

#include "base/error.h"
#include "recoup/weights.h"
#include "store/backend.h"
#include "store/space.h"

typedef enum rc_file_mode {
    RC_FILE_DIRECT,   /* bypasses the page cache, and moves whole pages */
    RC_FILE_BUFFERED, /* if direct I/O is refused: whole pages, and the cache is emptied at once */
    /* For a checkpoint, whose cached pages other ranks and later runs share, and for writable
     * homes, where a read must see what was written through the mapping. */
    RC_FILE_CACHED,
} rc_file_mode;

/* recoup/weights.h has the functions that make and free a file. */
typedef struct recoup_weight_file {
    atomic_size_t references;
    rc_os_file handle;
    bool is_checkpoint;
    char title[RC_MESSAGE_BYTES]; /* for messages */
    _Atomic rc_file_mode mode;
    size_t available_bytes;    /* on its file system, when it was made */
    atomic_size_t limit_bytes; /* the size at which the drive was full; SIZE_MAX until then */
    atomic_bool is_halted;     /* moving stops before the next system call, with RECOUP_HOST */
    rc_space space;
    rc_mutex space_lock; /* for homes, which may be freed on any thread */
} rc_file;

/* Takes room for a home, in one range. For a writable home the room is reserved on the drive
 * too. */
recoup_status rc_file_take(rc_file *file, size_t bytes, bool is_writable, rc_extent *extent);
void rc_file_give(rc_file *file, rc_extent extent);

/* Moves two parts of memory in turn to or from the `extents` laid end to end, starting `skip_bytes`
 * into them. Unless the file is cached, addresses, offsets and sizes are whole pages. Returns
 * RECOUP_FULL if the file cannot grow. */
recoup_status rc_file_move(rc_file *file, rc_direction direction, const rc_extents *extents,
                           size_t skip_bytes, rc_part first, rc_part second);

/* Moves a piece of what the `extents` hold. The wanted bytes lie `piece.skip_bytes` into `pages`.
 * Unless the file is cached, the rest of their first and last page is moved too. */
recoup_status rc_file_move_piece(rc_file *file, rc_direction direction, const rc_extents *extents,
                                 rc_piece piece, char *pages);

/* The failure for "a value" or "a weight" whose checksum differs. */
recoup_status rc_file_changed(const rc_file *file, const char *what, size_t bytes);

#endif
