/* A home is the store's entry for one weight. It uses the same pinned memory and files as a parcel,
 * but it outlasts steps, and it has an address at which the weight can be read and written. */
#ifndef RC_HOME_H
#define RC_HOME_H

#include "store/file.h"
#include "store/lane.h"

typedef enum rc_home_kind {
    RC_HOME_BORROWED,
    RC_HOME_PINNED,
    RC_HOME_FILED,
    RC_HOME_WRITABLE
} rc_home_kind;

struct recoup_home {
    atomic_size_t references;
    rc_home_kind kind;
    char *data;
    size_t bytes;
    rc_cuda cuda; /* that pinned it */

    rc_file *file;
    rc_extent extent;  /* the home's whole pages in `file` */
    size_t lead_bytes; /* of the first page, before the weight; 0 without a file */
    uint64_t checksum; /* of the file's bytes, whatever has been written to the mapping */
    bool has_checksum; /* for a home in a checkpoint, false until its first read */
};

static inline size_t rc_home_piece_count(const recoup_home *home) {
    return rc_piece_count(home->lead_bytes, home->bytes, RC_LANE_PIECE_BYTES);
}

static inline rc_piece rc_home_piece(const recoup_home *home, size_t index) {
    return rc_piece_of(home->lead_bytes, home->bytes, RC_LANE_PIECE_BYTES, index);
}

/* Copies a piece to `pages`, which must be page-aligned if the home is in a file. Read the pieces
 * in order, with the same `checksum`: the last read fails if the file has changed. */
recoup_status rc_home_read(recoup_home *home, rc_piece piece, char *pages, uint64_t *checksum);

/* Updates a copy of a privately mapped home with what has been written to the home since. The copy
 * has whole pages, and the same offset within its first page as the home. */
void rc_home_refresh(const recoup_home *home, char *copy);

#endif
