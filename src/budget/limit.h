/* Turns a budget into a limit on a step, and a peak back into a budget. */
#ifndef RC_LIMIT_H
#define RC_LIMIT_H

#include "budget/margins.h"
#include "recoup.h"

/* Whether the room above the plan's peak is at least half of the bytes that the plan keeps. */
static inline bool rc_leaves_ample_room(const recoup_plan *plan, int64_t room_bytes) {
    return room_bytes - plan->peak_bytes >= plan->bytes.kept_bytes / 2;
}

recoup_status rc_budget_check(recoup_budget budget);
recoup_status rc_start_check(const recoup_start *start);

/* The budget in bytes, and how much of it is already in use when the step begins. */
int64_t rc_budget_bytes(recoup_budget budget, const recoup_start *start);
int64_t rc_budget_held_bytes(recoup_budget_kind kind, const recoup_start *start);

/* What a step can add without passing the budget, with no margin. It may be negative. */
int64_t rc_budget_room_bytes(recoup_budget budget, const recoup_start *start);

/* The level above which shedding cannot wait for the next block: a little above the limit.
 * INT64_MAX for "min". */
int64_t rc_budget_alarm_bytes(recoup_budget budget, const recoup_start *start);

/* recoup_budget_limit_bytes, but no more than the cap from controller.c. */
int64_t rc_budget_aim_bytes(recoup_budget budget, const recoup_start *start);

#endif
