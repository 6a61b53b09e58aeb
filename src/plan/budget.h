/* Turns a budget into a limit on a step, and a peak back into a budget. */
#ifndef RC_BUDGET_H
#define RC_BUDGET_H

#include "recoup.h"

/* Left unused where a step is scaled from another: not all of its memory follows the shape. */
#define RC_ESTIMATE_MARGIN 0.03

/* What is scaled up from another shape is taken to be this much larger still. */
#define RC_GROWTH_CAUTION 1.03

/* Without a plan, the rest of a step is only projected from one block, so it must fit this often.
 */
#define RC_PROJECTION_CAUTION 1.5

/* A block whose backward has never been seen is given this many times the room that is modelled. */
#define RC_UNSEEN_BACKWARD_CAUTION 2.0

/* When memory rises between blocks as never before, room is made for this many times that rise:
 * the backward of a loss needs more than its forward has saved. */
enum { RC_NEW_RISE_CAUTION = 2 };

/* A step may differ by this share from the one that its plan was made from, and still follow it. */
#define RC_PLAN_TOLERANCE 0.01

/* The share of a limit that may be kept with no way to shed it. The least margin covers that. */
#define RC_MOST_UNSHEDDABLE_SHARE 0.02

/* A failed allocation does not say how much is missing, so each try sheds one of this many shares.
 */
enum { RC_SHARES_TO_SHED = 8 };

/* By then all is gone, and a try can only be shedding what the one before it made. */
enum { RC_MOST_TRIES = 8 * RC_SHARES_TO_SHED };

/* Whether a plan leaves half as much of `room_bytes` free as shedding could free. */
static inline bool rc_leaves_ample_room(const recoup_plan *plan, int64_t room_bytes) {
    return room_bytes - plan->peak_bytes >= plan->bytes.kept_bytes / 2;
}

recoup_status rc_budget_check(recoup_budget budget);
recoup_status rc_start_check(const recoup_start *start);

/* What the budget comes to, and how much of that is gone when the step begins. */
int64_t rc_budget_bytes(recoup_budget budget, const recoup_start *start);
int64_t rc_budget_held_bytes(recoup_budget_kind kind, const recoup_start *start);

/* What a step can add without passing the budget, with no margin. It may be negative. */
int64_t rc_budget_room_bytes(recoup_budget budget, const recoup_start *start);

/* Where shedding cannot wait for the next block: a little above the limit. INT64_MAX for "min". */
int64_t rc_budget_alarm_bytes(recoup_budget budget, const recoup_start *start);

/* recoup_budget_limit_bytes, but no more than the device advises. */
int64_t rc_budget_aim_bytes(recoup_budget budget, const recoup_start *start);

#endif
