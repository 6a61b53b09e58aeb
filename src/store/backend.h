/* What a kind of tier provides. tier.c checks arguments, the order of calls and the capacity, and
 * refuses calls from a forked child, so a backend sees only valid calls from the process that made
 * it. */
#ifndef RC_BACKEND_H
#define RC_BACKEND_H

#include "base/memory.h"
#include "os/os.h"
#include "store/link.h"
#include "store/tier.h"

#include <stdatomic.h>

typedef enum rc_direction { RC_OUT, RC_IN, RC_DIRECTIONS } rc_direction;

typedef struct rc_backend {
    const char *name;    /* for messages */
    size_t parcel_bytes; /* of the backend's own parcel, which begins with an rc_parcel */

    /* Each starts the transfer of `parcel->span`, or fails with nothing started. */
    recoup_status (*put)(recoup_tier *tier, rc_parcel *parcel);
    recoup_status (*get)(recoup_tier *tier, rc_parcel *parcel);
    recoup_status (*settle)(recoup_tier *tier, rc_parcel *parcel, void *stream);
    /* As in tier.h. Both are NULL where settling does not make the caller wait. */
    bool (*await_briefly)(recoup_tier *tier, rc_parcel *parcel);
    void (*call_off)(recoup_tier *tier);
    /* Frees what the parcel holds, even if its put failed partway. */
    void (*discard)(recoup_tier *tier, rc_parcel *parcel);
    /* Updates the tier's measured speeds (`gauges`) and other statistics, without waiting. */
    void (*refresh)(recoup_tier *tier);
    /* Both are NULL where unused room costs nothing. `shrink` gives back what lies beyond `bytes`,
     * or returns false if some of that is in use. */
    void (*end_step)(recoup_tier *tier);
    bool (*shrink)(recoup_tier *tier, size_t bytes);
    /* Frees a tier without parcels, even if its construction failed partway. */
    void (*destroy)(recoup_tier *tier);
} rc_backend;

/* The start of every backend's own tier. */
struct recoup_tier {
    const rc_backend *backend;
    atomic_size_t references;
    int process;
    size_t granule_bytes; /* a parcel takes up a multiple of this */
    size_t capacity_bytes, used_bytes;
    size_t aside_bytes;  /* of the capacity, for other uses such as weights */
    size_t scarce_bytes; /* see recoup_link */
    size_t pinned_bytes;
    uint64_t written_bytes;
    bool buffered, staged;
    rc_gauge gauges[RC_DIRECTIONS];
};

struct rc_parcel {
    recoup_tier *tier;
    size_t room_bytes; /* what it takes up of the capacity */
    rc_span span;      /* of the latest transfer, as are the next three */
    rc_direction direction;
    bool in_flight;
    recoup_status outcome;
};

/* Leaves one reference, no capacity and blank gauges. */
void rc_tier_init(recoup_tier *tier, const rc_backend *backend, size_t granule_bytes);

static inline size_t rc_round_down(size_t bytes, size_t unit) { return bytes - (bytes % unit); }
static inline size_t rc_round_up(size_t bytes, size_t unit) {
    return rc_round_down(bytes + unit - 1, unit);
}

/* Large copies go in pieces. Pieces are counted from the start of the first page, so that a piece
 * of a file is whole pages. That start is `lead_bytes` before the first wanted byte. */
typedef struct rc_piece {
    size_t at;                /* where the piece begins, from the start of the first page */
    size_t skip_bytes, bytes; /* the part of it that is wanted */
    size_t start;             /* how many wanted bytes come before that part */
} rc_piece;

static inline size_t rc_piece_count(size_t lead_bytes, size_t bytes, size_t unit) {
    return (lead_bytes + bytes + unit - 1) / unit;
}

static inline rc_piece rc_piece_of(size_t lead_bytes, size_t bytes, size_t unit, size_t index) {
    size_t at = index * unit;
    size_t skip_bytes = index ? 0 : lead_bytes;
    return (rc_piece){at, skip_bytes, RC_MIN(lead_bytes + bytes - at, unit) - skip_bytes,
                      at + skip_bytes - lead_bytes};
}

#endif
