/* The options of one block that are worth choosing from. */
#ifndef RC_FRONTIER_H
#define RC_FRONTIER_H

#include "plan/trim.h"

/* Families of options that are found only on request. */
enum rc_family { RC_OFFLOADING = 1, RC_TRIMMED = 2, RC_CHECKPOINTED = 4 };
enum { RC_FAMILY_SETS = 8 };

/* Fills `options`, sorted by bytes kept. `families` is a mask of rc_family. */
recoup_status rc_frontier_find(const recoup_graph *graph, unsigned families, rc_options *options);

#endif
