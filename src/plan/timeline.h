/* A plan as a step follows it: the fates of all calls, and when each transfer starts and ends. */
#ifndef RC_TIMELINE_H
#define RC_TIMELINE_H

#include "recoup/plan.h"

/* A place in a step that does not depend on the plan. Later moments are larger. */
typedef int64_t rc_moment;

#define RC_NEVER INT64_MAX

static inline rc_moment rc_forward_moment(size_t call, int32_t point) {
    return ((int64_t)call << 28) + point;
}

static inline rc_moment rc_backward_moment(size_t call, int32_t event) {
    return (INT64_C(1) << 60) - rc_forward_moment(call, 0) + event;
}

typedef struct rc_timing {
    rc_moment settle_at; /* when the offload ends, and the device's copy is freed */
    rc_moment fetch_at, need_at;
} rc_timing;

typedef struct rc_plan {
    recoup_plan shown;  /* first, so that a recoup_plan pointer can be cast to rc_plan */
    rc_timing *timings; /* for each transfer; those are sorted by call */
    size_t *fetches;    /* the transfers that come back, in order */
    size_t fetch_count;
    bool keeps_everything; /* every call whose fates the planner chose keeps all saved values */
} rc_plan;

/* The peak without the weights, whose room is the same throughout. */
static inline int64_t rc_value_peak_bytes(const recoup_plan *plan) {
    return plan->peak_bytes - plan->staying_bytes - plan->slot_bytes;
}

void rc_plan_free(rc_plan *plan);

/* Frees the plan's points, which are large and are only for reports. */
void rc_plan_drop_points(rc_plan *plan);

#endif
