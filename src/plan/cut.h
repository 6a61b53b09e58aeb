/* The cheapest set of values to hold, at a given price of a byte in seconds: a minimum cut. */
#ifndef RC_CUT_H
#define RC_CUT_H

#include "recoup.h"

typedef struct rc_cut rc_cut;

recoup_status rc_cut_new(const recoup_graph *graph, rc_cut **cut);
void rc_cut_free(rc_cut *cut);

/* Writes RECOUP_KEEP or RECOUP_RECOMPUTE for each value, so that the price of the bytes held plus
 * the time of the operations replayed is least. */
void rc_cut_solve(rc_cut *cut, double seconds_per_byte, uint8_t *fates);

/* Holding a value that is later overwritten takes a copy, so it is only for opaque values. */
static inline bool rc_may_hold(const recoup_value *value) {
    return value->maker == RECOUP_NONE || !(value->flags & RECOUP_OVERWRITTEN);
}

#endif
