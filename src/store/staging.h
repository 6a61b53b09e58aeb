/* A stream for copies between a device and whatever is not pinned: ordinary memory, or a file. The
 * bytes pass in pieces through two pinned buffers, so that the link works on one buffer while the
 * CPU works on the other. */
#ifndef RC_STAGING_H
#define RC_STAGING_H

#include "store/stopwatch.h"

enum { RC_BUFFERS = 2 };

typedef struct rc_queued_move rc_queued_move;

typedef struct rc_staging {
    const rc_cuda *cuda;
    rc_stream stream; /* every copy ends on it; the owner may queue other copies there */
    size_t buffer_bytes;
    char *buffers;
    rc_event events[RC_BUFFERS];

    /* For copies with `move`. */
    bool is_busy[RC_BUFFERS]; /* the link may be using the buffer until its event */
    size_t first_buffer;      /* of the next copy */

    /* For copies with `host`. */
    rc_stream second_stream;
    rc_queued_move *oldest, *newest;
} rc_staging;

/* A copy has either `host` or `move`. The copies of one staging must not mix the two. */
typedef struct rc_staged_copy {
    rc_direction direction;
    char *device;
    size_t lead_bytes, bytes; /* as for rc_piece_of */

    /* Ordinary memory. The driver's thread fills or empties the buffers, so nobody waits. */
    char *host;
    rc_stopwatch *watch; /* times one piece on the link alone; may be NULL */

    /* Fills or empties a buffer on the calling thread, which waits for the link in between. */
    recoup_status (*move)(void *context, rc_piece piece, char *buffer);
    void *context;
} rc_staged_copy;

/* `staging` is all zero, and `cuda` outlives it. */
recoup_status rc_staging_open(rc_staging *staging, const rc_cuda *cuda, size_t buffer_bytes);

/* Both wait for all that is queued, and accept a staging that is all zero or failed to open. */
void rc_staging_drain(const rc_staging *staging);
void rc_staging_close(rc_staging *staging);

/* The rest need the context to be current. */

/* Pins the buffers now, and not at the first copy. Returns RECOUP_FULL if the driver refuses. */
recoup_status rc_staging_pin(rc_staging *staging);

/* The copy's last pieces may still be queued on return. After a failure, drain the stream. */
recoup_status rc_staging_copy(rc_staging *staging, const rc_staged_copy *copy);

/* Waits until the copies with `move` have been made. */
recoup_status rc_staging_await(rc_staging *staging);

#endif
