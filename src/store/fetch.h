/* Copies a group of homes into a slot of device memory, on a lane. */
#ifndef RC_FETCH_H
#define RC_FETCH_H

#include "graph/prefetch.h"
#include "store/home.h"

typedef struct rc_member {
    recoup_home *home;
    size_t offset; /* of the weight's first byte in a slot */
} rc_member;

struct recoup_group {
    rc_turn turn;             /* first, so that it can be cast to its group */
    size_t turns_in_a_row[2]; /* consecutive takes in the last pass, by recoup_direction */
    recoup_window *window;
    size_t room_bytes, weight_bytes, unpinned_bytes;
    uint64_t fetched_bytes;
    size_t count;
    rc_member members[];
};

/* The copies into one slot. All zero before the first. */
typedef struct rc_fetch {
    rc_trip trip;
    const recoup_group *group;
    char *memory;
    atomic_bool is_called_off;
    rc_event released, filled;
} rc_fetch;

/* The copy waits for the work queued on `stream`, and for the work queued before the last
 * rc_fetch_release. On CUDA the trip is over once the last copy has been queued. */
recoup_status rc_fetch_start(rc_fetch *fetch, rc_lane *lane, const recoup_group *group,
                             char *memory, void *stream);

/* Ends the trip as soon as possible, for a group that is no longer wanted. */
void rc_fetch_call_off(rc_fetch *fetch);

/* Accepts NULL. */
void rc_fetch_free(rc_fetch *fetch);

/* The rest are for a fetch whose trip is over. */

/* Work queued on `stream` from now on follows the copy. */
recoup_status rc_fetch_hand_to(const rc_fetch *fetch, void *stream);

/* The next copy will follow the work queued on `stream` so far. */
recoup_status rc_fetch_release(rc_fetch *fetch, void *stream);

/* Waits until the copy has been made. */
recoup_status rc_fetch_synchronize(const rc_fetch *fetch);

#endif
