#include "budget/limit.h"

#include "base/error.h"
#include "base/memory.h"
#include "graph/graph.h"

recoup_margins recoup_default_margins(void) {
    return (recoup_margins){.extra = RC_USUAL_MARGIN,
                            .total_on_cpu = RC_RESIDENT_MARGIN,
                            .callers_inputs = RC_CALLERS_INPUTS,
                            .optimizer_states = RC_OPTIMIZER_STATES};
}

recoup_status rc_budget_check(recoup_budget budget) {
    if ((unsigned)budget.kind > RECOUP_BUDGET_AUTO)
        return rc_fail(RECOUP_INVALID, "there is no kind of budget %d", (int)budget.kind);
    if (budget.bytes < 0) return rc_fail(RECOUP_INVALID, "a budget cannot be negative");
    return RECOUP_OK;
}

static bool is_size(int64_t bytes) { return bytes >= 0 && bytes <= RC_MAX_GRAPH_BYTES; }

recoup_status rc_start_check(const recoup_start *start) {
    if (is_size(start->held_bytes) && is_size(start->free_bytes) && is_size(start->reserve_bytes) &&
        is_size(start->callers_bytes) && start->cap_bytes >= 0 && start->margin >= 0 &&
        start->margin < 1)
        return RECOUP_OK;
    return rc_fail(RECOUP_INVALID, "a number of the step's start is out of range");
}

int64_t rc_budget_bytes(recoup_budget budget, const recoup_start *start) {
    if (budget.kind == RECOUP_BUDGET_AUTO) return start->held_bytes + start->free_bytes;
    return RC_MIN(budget.bytes, RC_MAX_GRAPH_BYTES);
}

int64_t rc_budget_held_bytes(recoup_budget_kind kind, const recoup_start *start) {
    return kind == RECOUP_BUDGET_EXTRA ? 0 : start->held_bytes;
}

int64_t recoup_budget_limit_bytes(recoup_budget budget, const recoup_start *start) {
    if (budget.kind == RECOUP_BUDGET_MIN) return 0;
    int64_t bytes = rc_budget_bytes(budget, start);
    if (budget.kind == RECOUP_BUDGET_EXTRA)
        bytes -= RC_MIN(start->callers_bytes, (int64_t)(RC_MOST_CALLERS_SHARE * (double)bytes));
    bytes -= rc_budget_held_bytes(budget.kind, start) + start->reserve_bytes;
    return RC_MAX((int64_t)((double)bytes * (1 - start->margin)), 1);
}

int64_t rc_budget_room_bytes(recoup_budget budget, const recoup_start *start) {
    return rc_budget_bytes(budget, start) - rc_budget_held_bytes(budget.kind, start);
}

int64_t rc_budget_alarm_bytes(recoup_budget budget, const recoup_start *start) {
    if (budget.kind == RECOUP_BUDGET_MIN) return INT64_MAX;
    double limit_bytes = (double)recoup_budget_limit_bytes(budget, start);
    return (int64_t)(limit_bytes * (1 + RC_MIN(RC_PLAN_TOLERANCE, start->margin)));
}

int64_t rc_budget_aim_bytes(recoup_budget budget, const recoup_start *start) {
    int64_t limit_bytes = recoup_budget_limit_bytes(budget, start);
    return start->cap_bytes ? RC_MIN(limit_bytes, start->cap_bytes) : limit_bytes;
}

int64_t recoup_budget_floor_bytes(recoup_budget_kind kind, const recoup_start *start,
                                  int64_t peak_bytes) {
    /* The 2 and the 1 make up for rounding down, here and in the limit. */
    int64_t bytes = rc_budget_held_bytes(kind, start) + start->reserve_bytes +
                    (int64_t)((double)peak_bytes * RC_FLOOR_SLACK / (1 - start->margin)) + 2;
    if (kind != RECOUP_BUDGET_EXTRA) return bytes;
    return RC_MIN(bytes + start->callers_bytes,
                  (int64_t)((double)bytes / (1 - RC_MOST_CALLERS_SHARE)) + 1);
}
