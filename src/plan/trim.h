/* Lowers a block's peak: values that are idle at the peak are freed, and recomputed when needed. */
#ifndef RC_TRIM_H
#define RC_TRIM_H

#include "plan/option.h"

/* Appends the options left to a call whose forward ran with `fates`: those fates, then variants
 * that recompute more and more values for each use, each with a lower peak than the last. */
recoup_status rc_frontier_trim(rc_player *player, const uint8_t *fates, rc_options *options);

#endif
