/* Gives up kept values when memory runs short. Backward then replays or fetches them. */
#ifndef RC_SHED_H
#define RC_SHED_H

#include "tape/tape.h"

/* Something that a tape can give up, and the time that backward then takes for each byte. */
typedef struct rc_drop {
    recoup_id value; /* RECOUP_RERUN for all that a re-run makes, RECOUP_NONE if there is nothing */
    double seconds_per_byte;
} rc_drop;

/* Whether the call is over, its backward has not begun, and its fates are ours to choose. */
static inline bool rc_tape_can_shed(const rc_tape *tape) {
    return (tape->phase == RC_WATCHING || tape->phase == RC_WAITING) &&
           tape->rule == RC_RULE_PLANNED;
}

rc_drop rc_tape_cheapest_drop(rc_tape *tape);

/* Both return whether a value was shed. If so, they clear the tape's walk: see rc_tape_rewalk. */
bool rc_tape_drop_cheapest(rc_tape *tape);
bool rc_tape_offload_one(rc_tape *tape);

/* For a call that is still running: frees all replayable values, and holds none from now on. */
void rc_tape_go_lean(rc_tape *tape);

/* For a call that has just ended: marks as reserves what it holds only so that it can shed. */
void rc_tape_mark_reserves(rc_tape *tape);
void rc_tape_free_reserves(rc_tape *tape);

#endif
