/* What a search chooses from: the options of each call, and the tiers merged into one. */
#ifndef RC_PROBLEM_H
#define RC_PROBLEM_H

#include "plan/slots.h"

typedef struct rc_problem {
    const recoup_profile *profile;
    const recoup_request *request;
    double plain_seconds; /* of the step */
    double loaded_bytes;  /* streamed weights, on average for each call */
    bool has_choice, can_offload;
    int64_t largest_bytes; /* of the values that backward needs */
    int64_t point_count;

    const rc_options **menus; /* for each call */
    rc_options *fixed;        /* the menus of calls with a fixed rule */
    int64_t fixed_tier_bytes; /* what calls without a choice offload, whatever its price */

    size_t link_count;      /* the first so many of the request's links are used */
    recoup_link link;       /* the used links, merged into one */
    int64_t capacity_bytes; /* of the used links */
} rc_problem;

/* Uses all links. `trims` asks for the trimmed options too. Clear it even after a failure. */
recoup_status rc_problem_init(rc_problem *problem, const recoup_profile *profile,
                              const recoup_request *request, const rc_placement *placement,
                              bool trims);
void rc_problem_clear(rc_problem *problem);

void rc_problem_use_links(rc_problem *problem, size_t count);

/* Whether the call may be re-run just to save the CPU time of recording a tape. */
static inline bool rc_problem_may_checkpoint(const rc_problem *problem, const rc_call *call) {
    return problem->request->record_seconds > 0 && call->can_checkpoint;
}

/* Here a price is in seconds for each byte. Below the least price, no tier offers any room (see
 * price.h). */
double rc_problem_least_price(const rc_problem *problem);
int64_t rc_problem_supply_bytes(const rc_problem *problem, double tier_price);

/* Trimmed options take the longest to find, and lower the peak by a part of one block. That is
 * worth nothing where the limit is more than twice what recomputing every block would need. */
bool rc_has_ample_room(const recoup_profile *profile, int64_t limit_bytes);

/* The compute of a call, behind which its transfers can hide. */
typedef struct rc_work {
    double forward_seconds, backward_seconds;
} rc_work;

rc_work rc_work_of(const recoup_graph *graph);

#endif
