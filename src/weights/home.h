/* Where one weight lies on the host. A home in a file is read in pieces, each of whole pages. */
#ifndef RC_HOME_H
#define RC_HOME_H

#include "store/driver.h"
#include "weights/weight_file.h"

enum { RC_HOME_PIECE_BYTES = 4 * 1024 * 1024 };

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

    recoup_weight_file *file;
    uint64_t offset;   /* of its first page in the file */
    size_t lead_bytes; /* of that page, before the weight; 0 without a file */
    uint64_t checksum; /* of the file's bytes, whatever has been written to the mapping */
    bool has_checksum; /* a checkpoint's is known once it has been read */
};

/* The part of a piece that belongs to the weight. */
typedef struct rc_piece {
    size_t at; /* where the piece starts, from the start of the home's first page */
    size_t skip_bytes, bytes;
} rc_piece;

recoup_home *rc_home_retain(recoup_home *home);

/* With the rest of its first and last page, if it is in a file. */
size_t rc_home_padded_bytes(const recoup_home *home);

size_t rc_home_piece_count(const recoup_home *home);
rc_piece rc_home_piece(const recoup_home *home, size_t index);

/* Copies a piece to `pages`, which starts a page if the home is in a file. Read the pieces in
 * order, with one `*checksum` that starts at 0: the last fails if the file has changed. */
recoup_status rc_home_read(recoup_home *home, size_t index, char *pages, uint64_t *checksum);

/* Brings a whole copy of a home in a file up to date with what has been written to it since. */
void rc_home_refresh(const recoup_home *home, char *pages);

#endif
