/* Decides from step to step how much of a GPU's memory plans may use.
 *
 * A caching allocator cannot give back a segment that is partly in use, and kept values pin the
 * segments of large temporaries. From 3% to over 20% of a step's memory is *lost* in this way, and
 * that shows only once a plan has run. So each step's *cap* climbs by degrees towards a *ceiling*,
 * which allows for the loss so far.
 *
 * Backing off changes `most_bytes`, `ceded_bytes` or `evictions`. None of them is an absolute
 * amount of allocated memory, which would go stale as weights move and budgets change.
 *
 * The caller passes each reading of the counters to rc_controller_see before any other call, and
 * empties the allocator's cache whenever a call returns true. A zeroed controller is a new one. */
#ifndef RC_CONTROLLER_H
#define RC_CONTROLLER_H

#include "budget/counters.h"

/* What the readings have shown of one step. Once measuring stops, they may all miss the peak. */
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
    int64_t grown_bytes, lost_bytes; /* the cache's total growth; the most that a step lost */
    bool flushes_anyway;             /* even the leanest plan has needed the cache emptied */
    int64_t calm_cap_bytes;          /* the cap of the latest step that needed no flush */
    int64_t most_bytes;              /* if not 0, the highest cap allowed, after trouble */
    int64_t ceded_bytes; /* taken off the ceiling after flushes that a raised cap did not cause */
    int evictions;       /* how often running out of memory has sent weights home */
    int calm_steps;
} rc_controller;

/* The ceiling for caps, given `room_bytes` of free memory. The other arguments are as in
 * rc_controller. */
int64_t rc_ceiling_bytes(int64_t room_bytes, int64_t lean_bytes, int64_t lost_bytes,
                         int64_t ceded_bytes);

void rc_controller_see(rc_controller *self, const rc_counters *now);

/* Call it before rc_controller_cap_bytes. If it returns true, first empty the cache and read the
 * counters again. */
bool rc_controller_prepare(rc_controller *self, const rc_card *card);

/* recoup_start's `cap_bytes`, for a step that begins or for a model that joins a running step.
 * `budget_bytes` is a total budget, or 0. */
int64_t rc_controller_cap_bytes(rc_controller *self, const rc_card *card, int64_t budget_bytes,
                                int64_t reserve_bytes);

/* Call it whenever the ledger calls `read_memory`, which shows that the step is running. */
bool rc_controller_note_running(rc_controller *self);

/* `peak_bytes` is as in recoup_stats. If the allocator peaked higher before this step, it is only
 * an upper bound. */
bool rc_controller_end_step(rc_controller *self, const rc_card *card, int64_t peak_bytes);

/* For a step that has not finished its backward, whatever the cause. */
void rc_controller_abandon_step(rc_controller *self, const rc_card *card);

/* How much of `room_bytes` weights and values may take together, once caps have settled. */
int64_t rc_controller_weights_cap_bytes(const rc_controller *self, int64_t room_bytes);

#endif
