#include "store/home.h"

#include "base/checksum.h"
#include "store/host_memory.h"

#include <string.h>

/* A CPU kernel may choose its path, and so its rounding, by an operand's address modulo this. */
enum { ALIGNMENT_BYTES = 64 };

static recoup_status new_home(rc_home_kind kind, size_t bytes, recoup_home **home) {
    *home = NULL;
    if (!bytes) return rc_fail(RECOUP_INVALID, "a weight without bytes needs no home");
    if (!RC_NEW(*home, 1)) return rc_no_memory();
    atomic_init(&(*home)->references, 1);
    (*home)->kind = kind;
    (*home)->bytes = bytes;
    return RECOUP_OK;
}

static recoup_status finish(recoup_status status, recoup_home **home) {
    if (status == RECOUP_OK) return status;
    recoup_home_free(*home);
    *home = NULL;
    return status;
}

static char *pages_of(const recoup_home *home) { return home->data - home->lead_bytes; }

static size_t padded_bytes(const recoup_home *home) {
    return rc_round_up(home->lead_bytes + home->bytes, rc_os_page_bytes());
}

void recoup_home_free(recoup_home *home) {
    if (!home || atomic_fetch_sub(&home->references, 1) != 1) return;
    if (home->file) rc_os_unmap(pages_of(home), padded_bytes(home));
    /* Only a writable home gives its room back. recoup_home_copy may have mapped any other home's
     * room a second time. */
    if (home->file && home->kind == RC_HOME_WRITABLE) rc_file_give(home->file, home->extent);
    if (rc_cuda_try_enter(&home->cuda)) {
        rc_unpin(&home->cuda, RC_PIN_HOME, home->data);
        rc_cuda_leave(&home->cuda);
    }
    rc_cuda_close(&home->cuda);
    recoup_weight_file_free(home->file);
    rc_free(home);
}

void *recoup_home_data(const recoup_home *home) { return home->data; }

/* --- In memory ------------------------------------------------------------------------------- */

recoup_status recoup_home_borrow(void *data, size_t bytes, recoup_home **home) {
    *home = NULL;
    if (!data) return rc_fail(RECOUP_INVALID, "a weight of %zu bytes has no address", bytes);
    RC_TRY(new_home(RC_HOME_BORROWED, bytes, home));
    (*home)->data = data;
    return RECOUP_OK;
}

recoup_status recoup_home_pin(int device, size_t bytes, recoup_home **home) {
    RC_TRY(new_home(RC_HOME_PINNED, bytes, home));
    rc_cuda *cuda = &(*home)->cuda;
    recoup_status status = rc_cuda_open(cuda, device);
    if (status == RECOUP_OK)
        status = RC_IN_CONTEXT(cuda, rc_pin(cuda, RC_PIN_HOME, bytes, &(*home)->data));
    return finish(status, home);
}

/* --- Pages of a private mapping -------------------------------------------------------------- */

/* Counts the read and written pages of a mapping. The page tables show every write, even one that
 * bumps no tensor's version counter. */
typedef struct census {
    char *mapping;
    char *copy; /* gets the written pages, unless it is NULL */
    bool drops;
    recoup_pages pages;
} census;

static void visit_run(void *context, rc_page_state state, size_t at, size_t bytes) {
    census *self = context;
    if (state == RC_PAGE_WRITTEN) {
        self->pages.written_bytes += bytes;
        if (self->copy) memcpy(self->copy + at, self->mapping + at, bytes);
    } else if (state == RC_PAGE_READ) {
        self->pages.read_bytes += bytes;
        if (self->drops) rc_os_unload_pages(self->mapping + at, bytes);
    }
}

recoup_pages recoup_pages_count(void *data, size_t bytes, bool drop) {
    size_t lead_bytes = (uintptr_t)data % rc_os_page_bytes();
    census self = {.mapping = (char *)data - lead_bytes, .drops = drop};
    self.pages.is_known = rc_os_visit_pages(
        self.mapping, rc_round_up(lead_bytes + bytes, rc_os_page_bytes()), visit_run, &self);
    return self.pages;
}

/* Copies the pages that have been written to, or all if the system does not say which they are. */
static void copy_written(char *mapping, size_t bytes, char *copy) {
    bytes = rc_round_up(bytes, rc_os_page_bytes());
    if (!rc_os_visit_pages(mapping, bytes, visit_run, &(census){.mapping = mapping, .copy = copy}))
        memcpy(copy, mapping, bytes);
}

void rc_home_refresh(const recoup_home *home, char *copy) {
    if (home->kind == RC_HOME_FILED)
        copy_written(pages_of(home), padded_bytes(home), copy - home->lead_bytes);
}

/* --- In a file ------------------------------------------------------------------------------- */

static recoup_status move_piece(recoup_home *home, rc_direction direction, rc_piece piece,
                                char *pages) {
    return rc_file_move_piece(home->file, direction, &(rc_extents){&home->extent, 1}, piece, pages);
}

recoup_status rc_home_read(recoup_home *home, rc_piece piece, char *pages, uint64_t *checksum) {
    if (!home->file) {
        memcpy(pages + piece.skip_bytes, home->data + piece.start, piece.bytes);
        return RECOUP_OK;
    }
    RC_TRY(move_piece(home, RC_IN, piece, pages));
    if (home->kind == RC_HOME_WRITABLE) return RECOUP_OK;
    *checksum = rc_checksum(piece.at ? *checksum : 0, pages + piece.skip_bytes, piece.bytes);
    if (piece.start + piece.bytes == home->bytes) {
        if (home->has_checksum && *checksum != home->checksum)
            return rc_file_changed(home->file, "a weight", home->bytes);
        home->checksum = *checksum;
        home->has_checksum = true;
    }
    if (home->data) copy_written(pages_of(home) + piece.at, piece.skip_bytes + piece.bytes, pages);
    return RECOUP_OK;
}

/* Maps the home from `file`. An existing mapping is replaced atomically, or not at all. */
static recoup_status map(recoup_home *home, rc_file *file, rc_extent extent) {
    char *pages = home->data ? pages_of(home) : NULL;
    bool is_shared = home->kind == RC_HOME_WRITABLE;
    int error = pages ? -rc_os_remap(&file->handle, extent.offset, extent.bytes, pages)
                      : -rc_os_map(&file->handle, extent.offset, extent.bytes, is_shared, &pages);
    if (error)
        return rc_fail(RECOUP_IO, "cannot map a weight of %zu bytes from its file: %s", home->bytes,
                       rc_os_describe(error));
    atomic_fetch_add(&file->references, 1);
    recoup_weight_file_free(home->file);
    home->file = file;
    home->extent = extent;
    home->data = pages + home->lead_bytes;
    return RECOUP_OK;
}

recoup_status recoup_home_map(rc_file *file, uint64_t offset, size_t bytes, recoup_home **home) {
    RC_TRY(new_home(RC_HOME_FILED, bytes, home));
    (*home)->lead_bytes = offset % rc_os_page_bytes();
    rc_extent extent = {offset - (*home)->lead_bytes, padded_bytes(*home)};
    return finish(map(*home, file, extent), home);
}

recoup_status recoup_home_copy(const recoup_home *home, recoup_home **copy) {
    *copy = NULL;
    if (home->kind != RC_HOME_FILED) return rc_fail(RECOUP_INVALID, "this home is not in a file");
    RC_TRY(recoup_home_map(home->file, home->extent.offset + home->lead_bytes, home->bytes, copy));
    rc_home_refresh(home, (*copy)->data);
    return RECOUP_OK;
}

/* `filed` is not mapped yet. The source is about to be freed, so what was written is read back and
 * checked. */
static recoup_status write_and_check(recoup_home *source, recoup_home *filed, char *pages) {
    uint64_t checksum = 0;
    for (size_t i = 0; i < rc_home_piece_count(filed); i++) {
        rc_piece piece = rc_home_piece(filed, i);
        RC_TRY(rc_home_read(source, piece, pages, &checksum));
        filed->checksum = rc_checksum(filed->checksum, pages + piece.skip_bytes, piece.bytes);
        RC_TRY(move_piece(filed, RC_OUT, piece, pages));
    }
    filed->has_checksum = true;
    for (size_t i = 0; i < rc_home_piece_count(filed); i++)
        RC_TRY(rc_home_read(filed, rc_home_piece(filed, i), pages, &checksum));
    return RECOUP_OK;
}

static recoup_status move_to(recoup_home *home, recoup_home *source, rc_file *file) {
    recoup_home filed = {
        .kind = RC_HOME_FILED, .bytes = home->bytes, .file = file, .lead_bytes = home->lead_bytes};
    RC_TRY(rc_file_take(file, padded_bytes(home), false, &filed.extent));
    char *pages = rc_os_allocate(RC_LANE_PIECE_BYTES);
    recoup_status status = pages ? write_and_check(source, &filed, pages) : rc_no_memory();
    if (pages) rc_os_free(pages, RC_LANE_PIECE_BYTES);
    if (status == RECOUP_OK) status = map(home, file, filed.extent);
    if (status != RECOUP_OK) {
        rc_file_give(file, filed.extent);
        return status;
    }
    home->checksum = filed.checksum;
    home->has_checksum = true;
    return RECOUP_OK;
}

recoup_status recoup_home_write(rc_file *file, const void *data, size_t bytes, recoup_home **home) {
    *home = NULL;
    if (!data) return rc_fail(RECOUP_INVALID, "a weight of %zu bytes has no address", bytes);
    RC_TRY(new_home(RC_HOME_FILED, bytes, home));
    (*home)->lead_bytes = (uintptr_t)data % ALIGNMENT_BYTES;
    return finish(move_to(*home, &(recoup_home){.data = (char *)data}, file), home);
}

recoup_status recoup_home_rewrite(recoup_home *home, rc_file *file) {
    if (home->kind != RC_HOME_FILED) return rc_fail(RECOUP_INVALID, "this home is not in a file");
    return move_to(home, home, file);
}

/* --- Writable, in a file --------------------------------------------------------------------- */

recoup_status recoup_home_reserve(rc_file *file, const void *like, size_t bytes,
                                  recoup_home **home) {
    RC_TRY(new_home(RC_HOME_WRITABLE, bytes, home));
    (*home)->lead_bytes = (uintptr_t)like % ALIGNMENT_BYTES;
    rc_extent extent = {0};
    RC_TRY(finish(rc_file_take(file, padded_bytes(*home), true, &extent), home));
    recoup_status status = map(*home, file, extent);
    if (status != RECOUP_OK) rc_file_give(file, extent);
    return finish(status, home);
}

static recoup_status check_writable(const recoup_home *home) {
    if (home->kind == RC_HOME_WRITABLE) return RECOUP_OK;
    return rc_fail(RECOUP_INVALID, "this home is not a writable one");
}

recoup_status recoup_home_store(recoup_home *home, const void *data) {
    RC_TRY(check_writable(home));
    return rc_file_move(home->file, RC_OUT, &(rc_extents){&home->extent, 1}, home->lead_bytes,
                        (rc_part){(void *)data, home->bytes}, (rc_part){0});
}

recoup_status recoup_home_load(recoup_home *home, bool for_writing) {
    RC_TRY(check_writable(home));
    if (rc_os_load_pages(pages_of(home), padded_bytes(home), for_writing)) return RECOUP_OK;
    return rc_fail(RECOUP_IO, "cannot %s %zu bytes in %s: the drive %s",
                   for_writing ? "update" : "read", home->bytes, home->file->title,
                   for_writing ? "is full or failing" : "is failing");
}

void recoup_home_unload(recoup_home *home) {
    if (home->kind == RC_HOME_WRITABLE) rc_os_unload_pages(pages_of(home), padded_bytes(home));
}
