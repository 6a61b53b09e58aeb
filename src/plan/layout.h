/* A step as a row of points, each with the memory that it needs if every transfer is made at the
 * last moment. Only the simulator uses this. */
#ifndef RC_LAYOUT_H
#define RC_LAYOUT_H

#include "plan/slots.h"

/* The points at which a transfer's stages happen. */
typedef struct rc_course {
    size_t start, dies, settle, fetch, need; /* `need` is point_count if it is never needed */
    double cautious_until_seconds;
} rc_course;

typedef struct rc_crest {
    size_t point;
    int64_t bytes;
} rc_crest;

typedef struct rc_simulation {
    const recoup_profile *profile;
    const recoup_request *request;
    int64_t limit_bytes;
    rc_plan *plan;
    recoup_point *points;
    size_t point_count, first_backward;
    double *seconds;                      /* of compute, at each point */
    size_t *forward_from, *backward_from; /* for each call */
    double record_seconds;                /* of all tapes */
    rc_course *courses;
    rc_loader loader;
    double in_free_at[RECOUP_MAX_TIERS]; /* when each link is free to fetch weights or values */
    size_t *queue;                       /* scratch, for each transfer */
    rc_crest *crests;                    /* scratch, for each point of backward */
} rc_simulation;

/* Makes `s->plan`, with its points and transfers, from `s->profile` and `s->request`. Even after a
 * failure, the caller frees the plan and calls rc_simulation_clear. */
recoup_status rc_lay_out(rc_simulation *s, const rc_option *const *options);
void rc_simulation_clear(rc_simulation *s);

#endif
