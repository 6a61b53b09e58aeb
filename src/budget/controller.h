/* Decides from step to step how much of a GPU's memory plans may use.
 *
 * A caching allocator cannot give back a segment that is partly in use, and kept values pin the
 * segments of large temporaries. From 3% to over 20% of a step's memory is *lost* in this way, and
 * that shows only once a plan has run. So each step's *cap* climbs by degrees towards a *ceiling*,
 * which allows for the loss so far.
 *
 * Backing off changes `most_bytes`, `ceded_bytes` or `evictions`. None is a level of allocated
 * memory: weights come and go and budgets change, so a level would soon mean something else.
 *
 * The host passes each reading of the counters to rc_controller_see before any other call, and
 * empties the allocator's cache whenever a call returns true. A zeroed controller is a new one. */
#ifndef RC_CONTROLLER_H
#define RC_CONTROLLER_H

#include "budget/counters.h"

/* What the readings have shown of one step. Under a settled plan they may all miss its peak. */
typedef struct rc_seen_step {
    enum { RC_NO_STEP, RC_STEP_ADVISED, RC_STEP_RUNNING } phase; /* advised: it has its cap */
    rc_counters start, highest;
    int64_t occupied_bytes, reserved_bytes; /* the most that any reading has shown */
    int64_t cap_bytes;
    int64_t spill_bytes; /* what the allocator reserves beyond this lies in RAM */
} rc_seen_step;

typedef struct rc_controller {
    rc_counters now;
    rc_seen_step step;
    bool has_advised;   /* any step has been given a cap */
    int finished_steps; /* counts to 2 */
    /* Peaks above a step's start: of the leanest plan, of any step, and of the latest step. */
    int64_t lean_bytes, highest_bytes, latest_bytes;
    int64_t grown_bytes, lost_bytes; /* what steps took from the driver; the most that one lost */
    bool flushes_anyway;             /* even the leanest plan has needed the cache emptied */
    int64_t calm_cap_bytes;          /* of the latest step that did not need it emptied */
    int64_t most_bytes;              /* if not 0, the highest cap allowed, after trouble */
    int64_t ceded_bytes; /* off the ceiling, for flushes that no rise of the cap explains */
    int evictions;       /* how often weights have left for a step that ran out of memory */
    int calm_steps;
} rc_controller;

/* The level at which caps settle within `room_bytes`. The rest are as in rc_controller. */
int64_t rc_ceiling_bytes(int64_t room_bytes, int64_t lean_bytes, int64_t lost_bytes,
                         int64_t ceded_bytes);

void rc_controller_see(rc_controller *self, const rc_counters *now);

/* Before rc_controller_cap_bytes. Returns whether to empty the cache, and read again, first. */
bool rc_controller_prepare(rc_controller *self, const rc_card *card);

/* recoup_start's `cap_bytes`, for a step that begins or for a model that joins a running step.
 * `budget_bytes` is a total budget, or 0. */
int64_t rc_controller_cap_bytes(rc_controller *self, const rc_card *card, int64_t budget_bytes,
                                int64_t reserve_bytes);

/* Call it at each `read_memory` of the ledger: only a step that is running makes those. */
bool rc_controller_note_running(rc_controller *self);

/* `peak_bytes` is as in recoup_stats. After an earlier, higher peak it is only an upper bound. */
bool rc_controller_end_step(rc_controller *self, const rc_card *card, int64_t peak_bytes);

/* For a step that has not finished its backward, whatever the cause. */
void rc_controller_abandon_step(rc_controller *self, const rc_card *card);

/* How much of a room weights and values may take together, once caps have settled. */
int64_t rc_controller_weights_cap_bytes(const rc_controller *self, int64_t room_bytes);

#endif
