/* Hands out room in a file or an arena. A request gets the lowest free bytes, in as many extents as
 * that takes, so no room is ever lost to fragmentation and a file grows only to its peak use. */
#ifndef RC_SPACE_H
#define RC_SPACE_H

#include "base/memory.h"
#include "recoup.h"

typedef struct rc_extent {
    uint64_t offset;
    size_t bytes;
} rc_extent;

typedef struct rc_extents {
    rc_extent *at;
    size_t count;
} rc_extents;

/* All zero is an empty space. */
typedef struct rc_space {
    RC_LIST(rc_extent) holes; /* in order, and never touching */
    size_t free_bytes;
    size_t taken_count; /* extents in use; each may need an entry in `holes` when given back */
} rc_space;

/* Adds room that the space did not have. */
recoup_status rc_space_add(rc_space *space, rc_extent extent);

/* `bytes` is at most `free_bytes`. A failure changes nothing. */
recoup_status rc_space_take(rc_space *space, size_t bytes, rc_extents *extents);

/* Takes the lowest single range that is large enough, for what must not be split. */
recoup_status rc_space_take_whole(rc_space *space, size_t bytes, rc_extent *extent);
void rc_space_give_whole(rc_space *space, rc_extent extent);

/* Returns the room and empties `extents`. Never allocates. */
void rc_space_give(rc_space *space, rc_extents *extents);

/* Where the last taken extent ends, in a space that reaches from 0 to `limit`. */
uint64_t rc_space_end(const rc_space *space, uint64_t limit);

void rc_space_clear(rc_space *space);

#endif
