/* A local search that adds to the useful options (the frontier) of a small block. */
#ifndef RC_POLISH_H
#define RC_POLISH_H

#include "plan/option.h"

/* Appends the options that differ from a good one in a single fate and that no other beats. Leaves
 * the options of a large block as they are: there one value matters little, and a search costs
 * much. */
recoup_status rc_polish(rc_player *player, bool with_offload, rc_options *options);

#endif
