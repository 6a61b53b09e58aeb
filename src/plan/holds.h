/* Sets of values to hold that trade bytes for replay time well, with no regard to the peak. */
#ifndef RC_HOLDS_H
#define RC_HOLDS_H

#include "plan/option.h"

/* In a block with this many operations, one value matters little and is slow to try, so searches
 * try fewer. */
enum { RC_LARGE_BLOCK_OPS = 256 };

typedef struct rc_hold {
    uint8_t *fates; /* RECOUP_KEEP or RECOUP_RECOMPUTE */
    int64_t bytes;
    double seconds;
    bool on_hull, explored;
} rc_hold;

typedef RC_LIST(rc_hold) rc_holds;

/* Fills `holds` in order of bytes: from the smallest possible set, to one that replays nothing. */
recoup_status rc_holds_find(rc_player *player, rc_holds *holds);
void rc_holds_clear(rc_holds *holds);

#endif
