/* Simulates the loads that bring streamed blocks' weights into their slots during a step. */
#ifndef RC_SLOTS_H
#define RC_SLOTS_H

#include "plan/profile.h"
#include "plan/timeline.h"

/* Where the weights of each call are between their uses. */
typedef struct rc_placement {
    int32_t *homes; /* for each call: a link, or RECOUP_NONE if they stay on the device */
    int32_t slots;
} rc_placement;

/* The points of the simulation at which a load may start, and must be over. */
typedef struct rc_load_points {
    size_t start, need;
} rc_load_points;

typedef struct rc_loader {
    recoup_plan *plan;
    const recoup_link *links;
    rc_load_points *points; /* for each of the plan's loads; the caller frees it */
    size_t started, arrived;
} rc_loader;

/* Lists the plan's loads. `forward_from` and `backward_from` give each call's first points. */
recoup_status rc_loader_list(rc_loader *loader, const recoup_profile *profile,
                             const rc_placement *placement, const size_t *forward_from,
                             const size_t *backward_from);

/* Starts the loads that are due at `point` on links that are busy until `free_at`, and adds what
 * they take from compute to `*seconds`. Returns the time from which the point has its weights. */
double rc_loader_advance(rc_loader *loader, size_t point, double now, double *free_at,
                         double *seconds);

#endif
